"""Trains a small convolutional network on MNIST, and says where it ran and how well it did.

It needs only torch (1.9 or later) and no network. It trains on CUDA unless given --no-cuda, and
never falls back. Under torchrun, or with RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT set, the
ranks train one model together.
"""

from __future__ import annotations

import argparse
import array
import gzip
import hashlib
import json
import math
import os
import platform
import struct
import sys
import time
import traceback
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

RANK = int(os.environ.get("RANK") or 0)
WORLD_SIZE = int(os.environ.get("WORLD_SIZE") or 1)


@dataclass
class Report:
    ok: bool = False
    error: str | None = None
    message: str = ""
    device_type: str = "cpu"
    devices: list[str] = field(default_factory=list)
    world_size: int = WORLD_SIZE
    backend: str | None = None
    accuracy: float = 0.0
    seconds: float = 0.0
    torch: str = str(torch.__version__)
    cuda: str | None = None
    python: str = platform.python_version()


class Failure(Exception):
    """Reports an expected failure without a traceback. `kind` becomes the report's `error`."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def fraction(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError("must be from 0 to 1, such as 0.95")
    return float(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, default=Path(__file__).parent, help="a folder of MNIST or Fashion-MNIST IDX files")
    add("--no-cuda", action="store_true", help="train on the CPU")
    add("--min-accuracy", type=fraction, default=0.0, help="fail below this accuracy")
    add("--json", action="store_true", help="end with one line, MNIST_REPORT {json}")
    add("--batch-size", type=positive, default=64, help="images in one step, over all ranks")
    add("--test-batch-size", type=positive, default=1000, help="images tested at once")
    add("--epochs", type=positive, default=4, help="passes over the training images")
    add("--lr", type=float, default=0.05, help="the peak learning rate")
    add("--momentum", type=fraction, default=0.9, help="SGD's momentum")
    add("--seed", type=int, default=1, help="fixes the first weights and the order of the images")
    add("--log-interval", type=positive, default=50, help="steps between two lines of progress")
    add("--save-model", action="store_true", help="write mnist_cnn.pt to the current folder")
    add("--dir", help="write TensorBoard logs there, if TensorBoard is installed")
    add("--backend", choices=["gloo", "nccl", "mpi"], help="nccl on CUDA and gloo on the CPU, unless given")
    return parser.parse_args()


def say(line: str) -> None:
    # One write, so that ranks that share a stream cannot split each other's lines.
    sys.stdout.write(line + "\n")
    sys.stdout.flush()


def read_idx(folder: Path, name: str, item_shape: tuple[int, ...]) -> Tensor:
    """Reads an IDX file of bytes, gzipped or not, from the folder or from torchvision's `raw` below it."""
    names = [spelling + suffix for spelling in (name, name.replace("-idx", ".idx")) for suffix in (".gz", "")]
    found = [place / name for place in (folder, folder / "raw") for name in names if (place / name).is_file()]
    if not found:
        raise Failure("exception", f"{folder} has no {name}.gz. --data takes a folder of MNIST's four IDX files.")
    try:
        data = found[0].read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        layout = struct.Struct(f">HBBI{len(item_shape)}I")
        zero, kind, dimensions, *shape = layout.unpack_from(data)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise Failure("exception", f"{found[0]} cannot be read: {error}") from error
    values = bytearray(data[layout.size :])
    is_mnist = (zero, kind, dimensions, *shape[1:]) == (0, 8, len(shape), *item_shape)
    if not is_mnist or not values or len(values) != torch.Size(shape).numel():
        raise Failure("exception", f"{found[0]} is not a whole IDX file in MNIST's format.")
    if hasattr(torch, "frombuffer"):  # from torch 1.10
        return torch.frombuffer(values, dtype=torch.uint8).view(shape)
    return torch.ByteTensor(torch.ByteStorage.from_buffer(values)).view(shape)


def load(folder: Path, part: str, device: torch.device) -> tuple[Tensor, Tensor]:
    images = read_idx(folder, f"{part}-images-idx3-ubyte", (28, 28))
    labels = read_idx(folder, f"{part}-labels-idx1-ubyte", ())
    if len(images) != len(labels) or labels.max() > 9:
        raise Failure("exception", f"The {part} files in {folder} do not give each image one label from 0 to 9.")
    return images.to(device).unsqueeze(1).float().div_(255), labels.to(device).long()


def choose_device(no_cuda: bool) -> torch.device:
    if no_cuda:
        return torch.device("cpu")
    try:
        torch.cuda.init()  # unlike is_available(), this says why not
    except (AssertionError, RuntimeError) as error:
        raise Failure("no-cuda", f"torch cannot use CUDA: {error}\nPass --no-cuda to train on the CPU.") from error
    # A PyTorchJob sets no LOCAL_RANK: each of its pods sees only its own cards.
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK") or RANK) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5, stride=2, padding=2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 5, stride=2, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 2 * 2, 10), nn.LogSoftmax(1)),
    )


def distort(images: Tensor) -> Tensor:
    """Moves, turns and stretches each image a little, which makes up for having so few."""
    matrices = torch.eye(2, 3) + 0.3 * (torch.rand(len(images), 2, 3) - 0.5)
    grid = F.affine_grid(matrices.to(images.device), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False)


def open_tensorboard(folder: str | None) -> Any:
    if folder is None or RANK != 0:
        return None
    try:
        from torch.utils.tensorboard import SummaryWriter
    except Exception as error:  # an installed one can fail in other ways, as beside a setuptools that is too new
        is_absent = isinstance(error, ImportError) and error.name == "tensorboard"
        why = "is not installed" if is_absent else f"does not import ({type(error).__name__}: {error})"
        say(f"TensorBoard {why}, so nothing is written to {folder}.")
        return None
    return SummaryWriter(folder)


def sum_over_ranks(tensor: Tensor) -> Tensor:
    if WORLD_SIZE > 1:
        dist.all_reduce(tensor)
    return tensor


def train(model: nn.Module, images: Tensor, labels: Tensor, args: argparse.Namespace, board: Any) -> Iterator[set[str]]:
    """After each epoch, yields the types of device that outputs, parameters and gradients have been on."""
    if WORLD_SIZE > 1:
        model = nn.parallel.DistributedDataParallel(model, device_ids=[images.device] if images.is_cuda else None)
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=args.momentum)
    # The ranks share out each batch, so the same settings suit any number of them.
    batch_size = min(max(args.batch_size, WORLD_SIZE), len(images))
    steps = args.epochs * (len(images) // batch_size)
    same_on_every_rank = torch.Generator().manual_seed(args.seed)
    seen_on, images_seen, step = set(), 0, 0
    for epoch in range(1, args.epochs + 1):
        model.train()
        order = torch.randperm(len(images), generator=same_on_every_rank).to(images.device)
        for batch in order.split(batch_size)[: len(images) // batch_size]:
            step += 1
            share = batch[RANK::WORLD_SIZE]
            optimizer.param_groups[0]["lr"] = args.lr * math.sin(math.pi * math.sqrt(step / (steps + 1)))  # up, down
            optimizer.zero_grad()
            outputs = model(distort(images[share]))
            loss = 0.9 * F.nll_loss(outputs, labels[share]) - 0.1 * outputs.mean()  # with smoothed labels
            loss.backward()
            optimizer.step()
            images_seen += len(share)
            seen_on.add(outputs.device.type)
            seen_on.update(tensor.device.type for weight in model.parameters() for tensor in (weight, weight.grad))
            if RANK == 0 and step % args.log_interval == 0:
                say(f"epoch {epoch}, step {step} of {steps}: loss={loss.item():.4f}")
                if board:
                    board.add_scalar("loss", loss.item(), step)
        for statistic in model.buffers():  # each rank's BatchNorm has measured only its own share
            if statistic.is_floating_point():
                sum_over_ranks(statistic).div_(WORLD_SIZE)
        yield seen_on
    values = array.array("f", [value for tensor in model.state_dict().values() for value in tensor.flatten().tolist()])
    say(f"rank {RANK} of {WORLD_SIZE} saw {images_seen} images, weights {hashlib.sha256(values).hexdigest()[:16]}")


def measure_accuracy(model: nn.Module, images: Tensor, labels: Tensor, batch_size: int) -> float:
    correct = labels.new_zeros(1)
    model.eval()
    with torch.no_grad():
        for start in range(RANK * batch_size, len(images), WORLD_SIZE * batch_size):
            batch = slice(start, start + batch_size)
            correct += (model(images[batch]).argmax(1) == labels[batch]).sum()
    return int(sum_over_ranks(correct)) / len(images)


def device_names(device: torch.device) -> list[str]:
    """Return the device name of each rank. The names travel as a tensor, because all_gather_object needs NumPy."""
    name = (torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU").encode()
    table = torch.zeros(WORLD_SIZE, 256, dtype=torch.int32, device=device)
    table[RANK, : len(name)] = table.new_tensor(list(name))
    return [bytes(row).rstrip(b"\0").decode() for row in sum_over_ranks(table).tolist()]


def run(args: argparse.Namespace, report: Report) -> None:
    device = choose_device(args.no_cuda)
    training_set, test_set = load(args.data, "train", device), load(args.data, "t10k", device)
    if WORLD_SIZE > 1:
        report.backend = args.backend or ("nccl" if device.type == "cuda" else "gloo")
        if report.backend == "nccl" and args.no_cuda:
            raise Failure("exception", "NCCL needs CUDA. With --no-cuda, use --backend gloo.")
        dist.init_process_group(report.backend)
    report.devices = device_names(device)
    torch.manual_seed(args.seed + RANK)  # DistributedDataParallel gives every rank the first weights of rank 0
    model = network().to(device)
    board = open_tensorboard(args.dir)

    started = time.perf_counter()
    for epoch, seen_on in enumerate(train(model, *training_set, args, board), 1):
        ranks_off_cuda = int(sum_over_ranks(torch.tensor([int(seen_on != {"cuda"})], device=device)))
        report.device_type = "cpu" if ranks_off_cuda else "cuda"
        report.accuracy = measure_accuracy(model, *test_set, args.test_batch_size)
        report.seconds = round(time.perf_counter() - started, 2)
        if RANK == 0:
            say(f"accuracy={report.accuracy:.4f}")
        if board:
            board.add_scalar("accuracy", report.accuracy, epoch)

    if board:
        board.close()
    if args.save_model and RANK == 0:
        torch.save(model.cpu().state_dict(), "mnist_cnn.pt")
    if report.device_type != device.type:
        raise Failure("wrong-device", f"Training was asked of {device.type}, but ran on {report.device_type}.")
    if report.accuracy < args.min_accuracy:
        raise Failure("accuracy", f"The accuracy is {report.accuracy:.1%}, below the {args.min_accuracy:.1%} required.")


def main() -> int:
    args = parse_arguments()
    # Some releases of torch look up the user's name, which an arbitrary user id does not have.
    os.environ.setdefault("USER", "mnist")
    # The network is too small to gain from threads, and a container is often allowed fewer cores than it sees.
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)
    report = Report(cuda=torch.version.cuda)
    try:
        run(args, report)
        report.ok = True
        report.message = f"{report.accuracy:.1%} on {', '.join(report.devices)} in {report.seconds:.1f} s"
    except Failure as failure:
        report.error, report.message = failure.kind, str(failure)
    except Exception as error:
        traceback.print_exc()
        report.error, report.message = "exception", f"{type(error).__name__}: {error}"

    if not report.ok:
        sys.stderr.write(report.message + "\n")
    elif RANK == 0:
        say(f"Trained to {report.message}, with torch {report.torch}.")
    if RANK == 0 and args.json:
        say("MNIST_REPORT " + json.dumps(asdict(report)))
    if RANK != 0 and not report.ok and "TORCHELASTIC_RUN_ID" in os.environ:
        time.sleep(10)  # torchrun kills every rank once one has failed: let rank 0 report first
    if WORLD_SIZE > 1 and report.ok:
        dist.destroy_process_group()
    return 0 if report.ok else 1


if __name__ == "__main__":
    sys.exit(main())
