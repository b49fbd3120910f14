"""Chooses the cards that suit a row, and decides what happens when there are none."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torchkiln import compat
from torchkiln.errors import ConfigError, MachineError
from torchkiln.row import Claims
from torchkiln.runners.base import Gpus, NoGpu
from torchkiln.runners.faults import FREE_THE_CARD, cards_that_work, needed_mib

SMI_FIELDS = ("index", "uuid", "name", "driver_version", "memory.free", "memory.used", "compute_mode")
SMI_NEWER_FIELDS = ("mig.mode.current", "compute_cap")  # an older nvidia-smi refuses a query that names them
IDLE_MIB = 64  # less than any process takes
LAZY_LOADING_DRIVER = (515,)  # the one that came with CUDA 11.7


@dataclass(frozen=True)
class Card:
    index: str
    uuid: str
    name: str
    capability: tuple[int, int] | None  # None where neither the driver nor the table knows it
    driver: str
    free_memory: int | None = None  # MiB
    busy: bool = False  # its compute mode admits no further process
    mig: bool = False

    def __str__(self) -> str:
        capability = " (sm_{}{})".format(*self.capability) if self.capability else ""
        return f"GPU {self.index}, {self.name}{capability}"

    @property
    def trouble(self) -> str:
        """Return why this card could not train any row when it was listed, or an empty string."""
        return self.trouble_for(None)

    def trouble_for(self, cuda: str | None) -> str:
        """Return why this card could not train a row with this CUDA when it was listed, or an empty string."""
        if self.busy:
            return "is busy, and its compute mode admits no other process"
        is_old = () < compat.numbers(self.driver) < LAZY_LOADING_DRIVER
        needed = needed_mib(cuda, driver_loads_lazily=not is_old)
        if self.free_memory is not None and self.free_memory < needed:
            return f"has {self.free_memory} MiB free, and training needs {needed}"
        return ""


def smi_queries() -> Iterator[tuple[str, ...]]:
    """Yield the nvidia-smi commands that list the cards. Each suits an older driver than the one before."""
    for count in range(len(SMI_NEWER_FIELDS), -1, -1):
        fields = ",".join(SMI_FIELDS + SMI_NEWER_FIELDS[:count])
        yield "nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"


def read_cards(output: str) -> tuple[Card, ...]:
    cards = []
    for line in output.splitlines():
        values = [value.strip() for value in line.split(",")]
        if len(values) < len(SMI_FIELDS) or not values[0].isdecimal() or not values[1].startswith("GPU-"):
            continue
        said = dict(zip(SMI_FIELDS + SMI_NEWER_FIELDS, values, strict=False))
        free, used = (int(value) if value.isdecimal() else None for value in values[4:6])
        taken = said["compute_mode"].startswith("Exclusive") and (used or 0) > IDLE_MIB
        cards.append(
            Card(
                index=said["index"],
                uuid=said["uuid"],
                name=said["name"],
                capability=_capability(said.get("compute_cap", "")) or _capability(said["name"]),
                driver=said["driver_version"],
                free_memory=free,
                busy=taken or said["compute_mode"] == "Prohibited",
                mig=said.get("mig.mode.current") == "Enabled",
            )
        )
    return tuple(cards)


def mismatch(card: Card, claims: Claims) -> NoGpu | None:
    """Return why this card can never train that row, or None. Where the table has no answer, training will tell."""
    if card.mig:
        return NoGpu(f"{card} is split by MIG.", 'Use a whole card, or `runner = "kubernetes"` with a MIG resource.')
    if claims.cuda is None:
        return None
    floor = compat.min_driver(claims.cuda)
    if floor and () < compat.numbers(card.driver) < compat.numbers(floor):
        return NoGpu(
            f"The host's driver, {card.driver}, is too old for CUDA {claims.cuda}.",
            f"It needs driver {floor} or later.",
        )
    # A row that targets this card may bring a torch of its own, and inspection checks that.
    if claims.torch is None or card.capability is None or _is_target(card, claims):
        return None
    if compat.can_run(claims.torch, claims.cuda, card.capability, claims.architecture) is False:
        return NoGpu(
            f"torch {claims.torch} for CUDA {claims.cuda} has no kernels for {card}.",
            cards_that_work(compat.wheel_archs(claims.torch, claims.cuda, claims.architecture) or ()),
        )
    return None


def named(cards: Sequence[Card], wanted: Sequence[str]) -> tuple[Card, ...]:
    """Return the cards with these indexes or UUIDs. As with NVIDIA's tools, the start of a UUID is enough."""
    chosen: list[Card] = []
    for name in (name.strip().lower() for name in wanted):
        by_uuid = [card for card in cards if name.startswith("gpu-") and card.uuid.lower().startswith(name)]
        matches = list(cards) if name == "all" else [card for card in cards if card.index == name] or by_uuid
        if name != "all" and len(matches) != 1:
            listing = "\n".join(f"  {card}: {card.uuid}" for card in cards)
            raise MachineError(
                f"`gpu` names {name!r}, which is {'more than one' if matches else 'not a'} card of this machine.",
                f"Set `gpu` or TORCHKILN_GPU to `all`, or to the index or UUID of:\n{listing}",
            )
        chosen += matches
    return tuple(card for card in cards if card in chosen)


def pick(
    cards: Sequence[Card], claims: Claims, wanted: Sequence[str], is_reserved: Callable[[Card], bool]
) -> Gpus | NoGpu:
    """Return every wanted card that suits the row. If none is named, return one, preferring a free target GPU."""
    mismatches = {card: mismatch(card, claims) for card in (named(cards, wanted) if wanted else cards)}
    suitable = [card for card, why in mismatches.items() if why is None]
    if not suitable:
        reasons = [why for why in mismatches.values() if why]
        return NoGpu(
            " ".join(dict.fromkeys(why.reason for why in reasons)),
            " ".join(dict.fromkeys(why.hint for why in reasons if why.hint)),
        )

    # A card that another gate fills is worth waiting for. One that a stranger fills is not.
    reserved = {card: is_reserved(card) for card in suitable}
    troubled = [card for card in suitable if card.trouble_for(claims.cuda) and not reserved[card]]
    if troubled and (wanted or troubled == suitable):
        raise MachineError(" ".join(f"{card} {card.trouble_for(claims.cuda)}." for card in troubled), FREE_THE_CARD)
    if not wanted:
        usable = sorted((card for card in suitable if card not in troubled), key=lambda card: -(card.free_memory or 0))
        suitable = [min(usable, key=lambda card: (not _is_target(card, claims), reserved[card]))]
    return Gpus(len(suitable), tuple(card.uuid for card in suitable))


def narrowed_to(uuids: Sequence[str], image_env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that restrict a job to these cards, for a container that is given every card."""
    return {
        "CUDA_VISIBLE_DEVICES": ",".join(left_visible(uuids, image_env.get("CUDA_VISIBLE_DEVICES"))),
        "TORCHKILN_CARDS": ",".join(uuids),  # for the driver probe, which must see past the image's own setting
    }


def left_visible(uuids: Sequence[str], setting: str | None) -> list[str]:
    """Return the cards that this CUDA_VISIBLE_DEVICES leaves. CUDA stops at the first entry that names no card."""
    if setting is None:
        return list(uuids)
    visible = []
    for entry in map(str.strip, setting.split(",")):
        by_index = [uuid for index, uuid in enumerate(uuids) if entry == str(index)]
        by_uuid = [uuid for uuid in uuids if entry.startswith("GPU-") and uuid.startswith(entry)]
        if len(by_index + by_uuid) != 1:
            break
        visible += by_index + by_uuid
    return visible


def choose(found: Gpus | NoGpu, *, require_gpu: bool, allow_cpu: bool, publishing_to_repository: bool) -> Gpus | NoGpu:
    """Return the cards, or the NoGpu if training may use the CPU instead. Otherwise raise MachineError."""
    if isinstance(found, Gpus):
        return found
    if require_gpu:
        refusal = "--require-gpu rules out training on the CPU."
        ways = ["run this on a machine with a GPU that suits", "drop --require-gpu"]
    elif allow_cpu or not (found.has_unusable_card or publishing_to_repository):
        return found
    elif publishing_to_repository:
        refusal = "An image is published to a repository only after it has trained on a GPU."
        ways = [
            "run this on a machine with a GPU that suits",
            "run `stage` here, then `push-all --no-build` on such a machine",
            "pass --allow-cpu, or set `allow_cpu = true`, to publish it marked as not tested on a GPU",
        ]
    else:
        refusal = "The CPU does not stand in for a card that is there."
        ways = ["pass --allow-cpu to train on the CPU all the same"]
    lines = [found.hint, "Or:" if found.has_unusable_card else "You can:", *(f"  - {way}" for way in ways)]
    raise MachineError(f"{found.reason.rstrip('.')}. {refusal}", "\n".join(filter(None, lines)))


def _is_target(card: Card, claims: Claims) -> bool:
    return card.capability in map(_capability, claims.target_gpus)


def _capability(gpu: str) -> tuple[int, int] | None:
    try:
        return compat.capability(gpu)
    except ConfigError:
        return None
