import itertools
import threading
from dataclasses import replace

import pytest

from torchkiln.errors import MachineError
from torchkiln.row import Claims
from torchkiln.runners.base import Gpus, NoGpu
from torchkiln.runners.card_locks import is_reserved, reserve
from torchkiln.runners.cards import Card, choose, pick, read_cards

ROW = Claims(cuda="11.7", torch="2.0.0")
H100 = Card("0", "GPU-aa00", "NVIDIA H100", (9, 0), "550.54.14", 81000)
A100 = Card("1", "GPU-aa11", "NVIDIA A100", (8, 0), "550.54.14", 40000)
T4 = Card("2", "GPU-bb22", "Tesla T4", (7, 5), "550.54.14", 15000)
CARDS = (H100, A100, T4)


def taking(*cards):
    return Gpus(len(cards), tuple(card.uuid for card in cards))


def test_cards_are_read_from_nvidia_smi():
    first, second, third = read_cards(
        "Unable to determine the device handle for GPU 0000:3B:00.0: Unknown Error\n"
        "0, GPU-aa00, NVIDIA H100, 550.54.14, 81000, 1, Exclusive_Process, Disabled, 9.0\r\n"
        "1, GPU-b, NVIDIA A100, 550.54.14, [N/A], [N/A], Default, Enabled, 8.0\n"
        "2, GPU-c, Tesla T4, 550.54.14, 9000, 6000, Exclusive_Process, [N/A], 7.5\n"
    )
    assert first == H100
    assert (second.free_memory, second.mig, second.trouble) == (None, True, "")
    assert third.busy and not third.mig


@pytest.mark.parametrize(("name", "capability"), [("Tesla V100-SXM2-16GB", (7, 0)), ("Graphics Device", None)])
def test_an_old_driver_gives_only_the_name(name, capability):
    [card] = read_cards(f"0, GPU-a, {name}, 440.33.01, 16160, 16160, 0, Default")
    assert card.capability == capability


@pytest.mark.parametrize(
    ("claims", "wanted", "cards"),
    [
        (ROW, (), [A100]),
        (ROW, ("2",), [T4]),
        (ROW, ("gpu-BB",), [T4]),
        (ROW, ("2", "1", "GPU-bb22"), [A100, T4]),
        (ROW, ("all",), [A100, T4]),
        (replace(ROW, target_gpus=("T4",)), (), [T4]),
        (replace(ROW, target_gpus=("sm_90",)), (), [H100]),  # its own build of torch, which inspection checks
        (replace(ROW, torch="2.0.9"), (), [H100]),  # the table does not know it
        (Claims(), (), [H100]),
    ],
)
def test_it_takes_the_cards_that_suit(claims, wanted, cards):
    assert pick(CARDS, claims, wanted, is_reserved) == taking(*cards)


@pytest.mark.parametrize(
    ("card", "reason", "hint"),
    [
        (H100, "no kernels for GPU 0, NVIDIA H100 (sm_90)", "A100"),
        (replace(A100, driver="440.33.01"), "too old for CUDA 11.7", "450.80.02"),
        (replace(A100, mig=True), "MIG", "whole card"),
    ],
)
def test_no_card_that_suits_says_what_would(card, reason, hint):
    found = pick([card], ROW, (), is_reserved)
    assert reason in found.reason and hint in found.hint and not found.has_unusable_card


def test_drivers_compare_as_numbers():
    assert pick([replace(A100, driver="450.119.03")], ROW, (), is_reserved) == taking(A100)


@pytest.mark.parametrize("name", ["3", "GPU-aa", "GPU-cc", "", "T4"])
def test_an_unknown_card_lists_those_there_are(name):
    with pytest.raises(MachineError, match=r"Tesla T4.*GPU-bb22"):
        pick(CARDS, ROW, (name,), is_reserved)


@pytest.mark.parametrize("troubled", [replace(A100, busy=True), replace(A100, free_memory=200)])
def test_a_busy_or_full_card_is_avoided_or_reported(troubled):
    assert pick([troubled, T4], ROW, (), is_reserved) == taking(T4)
    for cards, wanted in [([H100, troubled], ()), ([troubled, T4], ("all",))]:
        with pytest.raises(MachineError, match="GPU 1"):
            pick(cards, ROW, wanted, is_reserved)
    with reserve(taking(A100)):  # another gate fills it, and will soon be done
        assert pick([troubled], ROW, (), is_reserved) == taking(A100)


@pytest.mark.parametrize(
    ("cuda", "driver", "has_room"),
    [
        ("11.7", "515.43.04", True),
        ("11.3", "550.54.14", False),
        ("10.2", "550.54.14", False),
        ("11.8", "470.82", False),
    ],
)
def test_a_context_without_lazy_loading_needs_more_room(cuda, driver, has_room):
    card = replace(T4, driver=driver, free_memory=1800)
    if has_room:
        assert pick([card], Claims(cuda=cuda), (), is_reserved) == taking(T4)
        return
    with pytest.raises(MachineError, match="1800 MiB free, and training needs 2560"):
        pick([card], Claims(cuda=cuda), (), is_reserved)


def test_a_card_that_no_gate_holds_comes_first():
    with reserve(taking(A100)):
        assert pick(CARDS, ROW, (), is_reserved) == taking(T4)
    assert pick(CARDS, ROW, (), is_reserved) == taking(A100)


def test_a_card_holds_one_gate_at_a_time():
    events = []

    def second_gate():
        with reserve(taking(T4, A100)):
            events.append("second")

    thread = threading.Thread(target=second_gate)
    with reserve(taking(T4)):
        thread.start()
        thread.join(0.3)
        events.append("first")
    thread.join()
    assert events == ["first", "second"]


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=3)))
def test_a_gpu_is_used_whatever_the_flags(flags):
    require_gpu, allow_cpu, publishing = flags
    assert choose(Gpus(), require_gpu=require_gpu, allow_cpu=allow_cpu, publishing_to_repository=publishing) == Gpus()


@pytest.mark.parametrize(
    ("case", "ways_out"),
    [
        ("", None),
        ("allow", None),
        ("allow publishing", None),
        ("allow has_unusable_card", None),
        ("allow has_unusable_card publishing", None),
        ("publishing", ["--allow-cpu", "`stage`", "machine with a GPU"]),
        ("has_unusable_card", ["--allow-cpu"]),
        ("has_unusable_card publishing", ["--allow-cpu", "`stage`"]),
        ("require", ["--require-gpu"]),
        ("require allow", ["--require-gpu"]),
        ("require allow has_unusable_card publishing", ["--require-gpu"]),
    ],
)
def test_without_a_gpu(case, ways_out):
    found = NoGpu("Why.", "The fix.", has_unusable_card="has_unusable_card" in case)
    flags = {"require_gpu": "require" in case, "allow_cpu": "allow" in case}
    if ways_out is None:
        assert choose(found, **flags, publishing_to_repository="publishing" in case) is found
        return
    with pytest.raises(MachineError) as raised:
        choose(found, **flags, publishing_to_repository="publishing" in case)
    for words in ["Why.", "The fix.", *ways_out]:
        assert words in str(raised.value)
