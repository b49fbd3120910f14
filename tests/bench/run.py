"""`nox -s bench [-- PART ...]`: docs/performance.md has the method and the last figures."""

import argparse
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from bench import peers
from bench.peers import BASE
from bench.source_packages import PACKAGE, measure_rebuilds
from zlib_ng import gzip_ng

from support.contents import wheel_layers
from support.nvcc import TOOLS
from support.project import Project, registry_get
from support.sandbox import ROOT, sandbox
from support.wheels import FILENAME, write_huge_wheel
from torchkiln import load
from torchkiln.building.compose import WORKERS
from torchkiln.certificates import ca_bundle
from torchkiln.layers.download import Downloader
from torchkiln.layers.groups import large_pins
from torchkiln.layers.python import Python
from torchkiln.lock.file import current_lock
from torchkiln.lock.network import host_network

MATRIX = 'packages = ["torchvision"]\n[[matrix]]\ncuda = "11.7"\ntorch = "2.0.0"\ntags = "row"\n'
CHANGES = {
    "2.0.1": ('"2.0.0"', '"2.0.1"'),
    "package": ('"torchvision"', '"torchvision", "einops"'),
    "base": ("[[matrix]]", 'base = "changed-base:1"\n[[matrix]]'),
    "application": ("[[matrix]]", 'dockerfile = "app.Dockerfile"\n[[matrix]]'),
    "zstd": ("[[matrix]]", 'compression = "zstd"\n[[matrix]]'),
}
MAKE_LAYER = """
import os, re, sys
from torchkiln.layers.tar import write_tar
from torchkiln.layers.wheel import installed_files
from torchkiln.oci.deflate import Gzip
write_tar(installed_files(open(sys.argv[1], "rb"), sys.argv[1], "3.10"), Gzip(open(os.devnull, "wb")))
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
CONVOLUTION = "import torch; torch.nn.Conv2d(1, 1, 3)(torch.ones(1, 1, 8, 8))"
PARTS = ["plan", "wheels", "classic", "containerd", "source"]
Project.launcher = ("env",)  # each run starts a Python of its own, as a user's does
missed = []
peaks = []  # the line VmHWM of each timed run


@dataclass
class Cost:
    seconds: float
    uploaded: int


def report(case, ours, theirs, ratio, target=None, met=True):
    print(f"| {case} | {ours} | {theirs} | {ratio} | {target or ''}{'' if met else ' MISSED'} |", flush=True)
    missed.extend([] if met else [case])


def report_speed(case, ours, theirs, least=None):
    ratio = theirs.seconds / ours.seconds
    target, met = least and f"{least:.3g}× or more", ratio >= (least or 0)
    report(case, f"{ours.seconds:.1f} s", f"{theirs.seconds:.1f} s", f"{ratio:.2f}× as fast", target, met)


def report_bytes(case, ours, theirs, most):
    share = ours.uploaded / theirs
    report(
        case,
        f"{ours.uploaded / 1e6:.1f} MB",
        f"{theirs / 1e6:.0f} MB",
        f"{share:.2%}",
        f"{most:.1%} or less",
        share <= most,
    )


def report_near(case, ours, theirs, form):
    report(case, form.format(ours), form.format(theirs), f"{ours / theirs:.2f}×", "1.1× or less", ours <= 1.1 * theirs)


def report_memory(case, kibibytes):
    megabytes = kibibytes * 1024 / 1e6
    report(case, f"{megabytes:.0f} MB", "", "", "500 MB or less", megabytes <= 500)


def timed(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def cost(registry, action):
    """Uploads are what the registry's process wrote, so a blob that is sent twice counts twice."""
    pid = (Path(registry["SANDBOX_REGISTRY_DIR"]).parent / "registry.pid").read_text().strip()

    def written():
        return int(re.search(r"wchar: (\d+)", Path(f"/proc/{pid}/io").read_text())[1])

    os.sync()
    before = written()
    return Cost(timed(action), written() - before)


@contextmanager
def machine(folder, port, store, registry=None):
    """A clone of the project on an empty engine."""
    with sandbox(port, store) as engine, tempfile.TemporaryDirectory() as clone:
        registry = registry or engine
        project = Project(folder).clone(Path(clone, "project"), engine)
        project.env["TORCHKILN_REPOSITORY"] = f"{registry['SANDBOX_REGISTRY']}/torchkiln"
        yield project, registry


def torchkiln(project, registry, change=None):
    """The gate is a double that takes no time."""
    if change == "base":
        rebased = (
            f"FROM debian:bookworm-slim\nRUN date >/changed\nCOPY --from={BASE} /usr/local /usr/local\nRUN ldconfig\n"
        )
        project.docker("buildx", "build", "--load", "--tag=changed-base:1", "-", stdin=rebased)
    locked_pins(project, change)
    options = {"DOUBLE_GATE": "1", "DOUBLE_GPU": "1", "hooks": {"after:finish": "grep VmHWM /proc/$PPID/status >peak"}}
    spent = cost(registry, lambda: project.run("push-all", "--locked", **options).expect(0))
    peaks.append((project.root / "peak").read_text())
    return spent


def locked_pins(project, change=None):
    project.write("versions.toml", MATRIX.replace(*CHANGES[change]) if change else MATRIX)
    shutil.copy(project.root / "first.txt", project.root / "locks/cuda11.7-torch2.0.0.txt")
    project.run("lock").expect(0)
    (row,) = load(project.root / "versions.toml")
    return [pin.requirement for pin in current_lock(row).pins]


def edit_source(project):
    """The application is 40 MB in 400 files, half of it text. One of them changes."""
    for number in range(400):
        project.write(f"app/{number}.py", random.Random(number).randbytes(50_000).hex())
    project.write("app/main.py", f"VERSION = {time.time()}\n")
    project.write("app.Dockerfile", f"FROM torchkiln\n{peers.APPLICATION}")


def cost_of_edits(project, publish):
    """Return the median of three edits. A first one, which adds the application, is not counted."""
    costs = []
    for _ in range(4):
        edit_source(project)
        costs.append(publish())
    return median_cost(costs[1:])


def measure_plain(project, registry):
    """Leave the image of `RUN pip install` under the tag `baseline:row`."""
    tag, dockerfile = f"{registry['SANDBOX_REGISTRY']}/baseline", peers.plain_dockerfile(locked_pins(project))
    costs = {"baseline": cost(registry, partial(peers.build_and_push, project, dockerfile, f"{tag}:row"))}
    costs["pip layer"] = Cost(0, registry_get(tag, "manifests/row").json()["layers"][-1]["size"])
    build = partial(peers.build_and_push, project, dockerfile + peers.APPLICATION, f"{tag}:app")
    costs["plain edit"] = cost_of_edits(project, partial(cost, registry, build))
    return costs


def measure_well_made(project, registry, store):
    tag, costs = f"{registry['SANDBOX_REGISTRY']}/well-made:row", {}
    for change in (None, "package", "2.0.1"):
        dockerfile = peers.well_made_dockerfile(locked_pins(project, change))
        build = partial(peers.build_and_push, project, dockerfile, tag, *peers.cache_flags(tag, store))
        costs[f"well-made {change or 'cold'}"] = cost(registry, build)
    return costs


def first_convolution(folder, store, repository, *, pigz=False):
    """Return the time from `docker pull` on an empty engine to the first convolution, and the image's size."""
    with machine(folder, 5240, store) as (project, engine):
        if pigz:  # where the engine looks for programs first
            subprocess.run([ROOT / "scripts/conda-forge", TOOLS / "pigz", "pigz"], check=True)
            (Path(engine["SANDBOX_REGISTRY_DIR"]).parent / "hooks/unpigz").symlink_to(TOOLS / "pigz/bin/unpigz")
        os.sync()
        seconds = timed(partial(project.docker, "run", "--rm", f"{repository}:row", "python", "-c", CONVOLUTION))
    return Cost(seconds, sum(layer["size"] for layer in registry_get(repository, "manifests/row").json()["layers"]))


def unpack_plain_tars(folder, store, repository):
    """Return the time that an empty engine takes to load the image from plain tars, which no build can beat."""
    manifest = registry_get(repository, "manifests/row").json()
    with machine(folder, 5240, store) as (project, _), tarfile.open(path := project.root / "image.tar", "w") as tar:
        names = [blob["digest"][7:] for blob in (manifest["config"], *manifest["layers"])]
        for name in dict.fromkeys(names):
            blob = registry_get(repository, f"blobs/sha256:{name}", stream=True).raw
            with (project.root / "blob").open("wb") as file:
                shutil.copyfileobj(blob if name == names[0] else gzip_ng.open(blob), file)
            tar.add(project.root / "blob", name)
        project.write("blob", json.dumps([{"Config": names[0], "RepoTags": ["plain:1"], "Layers": names[1:]}]))
        tar.add(project.root / "blob", "manifest.json")
        tar.close()
        os.sync()
        return Cost(timed(partial(project.docker, "load", f"--input={path}")), 0)


def large_layers(project):
    (row,) = load(project.root / "versions.toml")
    found = wheel_layers(project, local_image(project))
    return [found[pin.name] for pin in large_pins(current_lock(row).pins)]


def local_image(project):
    return project.run("build", "--json", DOUBLE_GATE="1", DOUBLE_GPU="1").expect(0).row["image"]


def import_times(project, ours, theirs):
    def import_torch(image):
        return timed(lambda: project.docker("run", "--rm", "--network=none", image, "python", "-c", "import torch"))

    pairs = [(import_torch(ours), import_torch(theirs)) for _ in range(8)][1:]
    return map(statistics.median, zip(*pairs, strict=True))


def measure_use(project, ours, theirs):
    mine, other = import_times(project, ours, theirs)
    report_near("`import torch` in a new container", mine, other, "{:.2f} s")
    gate = timed(lambda: project.run("check", f"--image={ours}", "--cuda=11.7", "--torch=2.0.0", "--strict").expect(0))
    report(
        "The whole gate, on the CPU",
        f"{gate:.1f} s",
        "",
        f"{gate / other:.1f}× `import torch`",
        "30 s or less",
        gate <= 30,
    )


def keep_registry(registry, kept):
    source, target = (each["SANDBOX_REGISTRY_DIR"] for each in (registry, kept))
    subprocess.run(["cp", "--archive", "--link", "--no-clobber", f"{source}/.", target], check=False)


def measure_times(folder, store, kept, is_first, with_use):
    """One repeat. The first leaves in the registry `kept` what a cold run publishes, and the images to pull.

    Two times that are in no ratio are taken only in the first: to compress as zstd, and to unpack plain tars.
    """
    costs, ours, zstd, plain = {}, *(f"{kept['SANDBOX_REGISTRY']}/{name}" for name in ("torchkiln", "zstd", "baseline"))
    with machine(folder, 5240, store) as (project, registry):
        project.docker("pull", BASE)
        costs |= measure_plain(project, registry)
        keep_registry(registry, kept)
    with machine(folder, 5240, store) as (project, registry):
        project.docker("pull", BASE)
        costs |= measure_well_made(project, registry, store)
    with machine(folder, 5240, store) as (project, registry):
        project.docker("pull", BASE)
        costs["cold"] = torchkiln(project, registry)
        keep_registry(registry, kept)
        if with_use:
            project.docker("pull", f"{plain}:row")
            measure_use(project, local_image(project), f"{plain}:row")
            project.docker("rmi", f"{plain}:row")
        if is_first:
            published = project.env["TORCHKILN_REPOSITORY"]
            project.env["TORCHKILN_REPOSITORY"] = f"{registry['SANDBOX_REGISTRY']}/zstd"
            costs["zstd"] = torchkiln(project, registry, "zstd")
            keep_registry(registry, kept)
            project.env["TORCHKILN_REPOSITORY"] = published
        costs["package"] = torchkiln(project, registry, "package")
        costs["2.0.1"] = torchkiln(project, registry, "2.0.1")
        costs["edit"] = cost_of_edits(project, partial(torchkiln, project, registry, "application"))
    with machine(folder, 5240, store, kept) as (project, registry):
        costs["nothing"] = cost(registry, lambda: project.run("push-all", "--locked").expect(0))
        assert project.docker("images", "--quiet") == "", "the fresh machine pulled or built something"
    costs["pull zstd"] = first_convolution(folder, store, zstd)
    costs["pull plain"] = first_convolution(folder, store, plain)
    costs["pull with pigz"] = first_convolution(folder, store, plain, pigz=True)
    if is_first:
        costs["plain tars"] = unpack_plain_tars(folder, store, ours)
    times = ", ".join(f"{case} {spent.seconds:.1f} s" for case, spent in costs.items() if spent.seconds)
    print(f"This repeat: {times}", file=sys.stderr, flush=True)
    return costs


def median_cost(costs):
    return Cost(statistics.median(each.seconds for each in costs), max(each.uploaded for each in costs))


def measure_store(folder, store, options):
    with sandbox(5244) as kept:
        runs = [measure_times(folder, store, kept, True, not options.times_only)]
        runs += [measure_times(folder, store, kept, False, False) for _ in range(options.repeats - 1)]
        costs = {case: median_cost([run[case] for run in runs if case in run]) for case in runs[0]}
        report_speed("Pull to first convolution, zstd", costs["pull zstd"], costs["pull plain"], 2)
        report_bytes("Size, zstd", costs["pull zstd"], costs["pull plain"].uploaded, 0.8)
        report_speed("The same, with pigz beside the engine", costs["pull zstd"], costs["pull with pigz"])
        report("Compressing the image as zstd, and pushing that", f"{costs['zstd'].seconds:.1f} s", "", "")
        # After any change the baseline runs and uploads its one layer again, so its cold run stands for each case.
        cold, pip_layer = costs["baseline"], costs["pip layer"].uploaded
        report_speed("Cold build and push", costs["cold"], cold, 4)
        report_speed("The same, against the well-made Dockerfile", costs["cold"], costs["well-made cold"], 1.5)
        report("The limit: to unpack plain tars once", f"{costs['plain tars'].seconds:.1f} s", "", "")
        report_speed("Then torch 2.0.1", costs["2.0.1"], cold, 10)
        report_speed("The same, against the well-made Dockerfile", costs["2.0.1"], costs["well-made 2.0.1"])
        report_bytes("Then torch 2.0.1, uploaded", costs["2.0.1"], pip_layer, 0.3)
        report_speed("One more small package", costs["package"], cold, 25)
        report_speed("The same, against the well-made Dockerfile", costs["package"], costs["well-made package"])
        report_bytes("One more small package, uploaded", costs["package"], pip_layer, 0.03)
        report_speed("One edited source file", costs["edit"], costs["plain edit"], 1 / 3)
        report_speed("Nothing changed, on a fresh machine", costs["nothing"], cold, 400)
        report_bytes("Nothing changed, uploaded", costs["nothing"], pip_layer, 0.001)
        report_memory("Peak memory", max(int(peak.split()[1]) for peak in peaks))
        if not options.times_only:
            measure_fresh_engines(folder, store, kept, pip_layer)
            measure_against_engine(folder, store, kept)


def measure_fresh_engines(folder, store, kept, pip_layer):
    layers = []
    for case, change, most in [
        ("Torch 2.0.1", "2.0.1", 0.3),
        ("One more small package", "package", 0.03),
        ("Another base", "base", 0.1),
    ]:
        with machine(folder, 5240, store, kept) as (project, registry):
            # Each meets the registry with the cold run's image under the row's tag.
            first = registry_get(repository := project.env["TORCHKILN_REPOSITORY"], "manifests/row")
            report_bytes(f"{case}, uploaded from a fresh engine", torchkiln(project, registry, change), pip_layer, most)
            headers = {"Content-Type": first.headers["Content-Type"]}
            assert registry_get(repository, "manifests/row", "PUT", data=first.content, headers=headers).ok
            layers.append(large_layers(project))
    report_layers(*layers[1:])


def measure_against_engine(folder, store, kept):
    """What the image's users get, beside the image whose layers the engine makes."""
    ours, theirs = (f"{kept['SANDBOX_REGISTRY']}/{name}" for name in ("torchkiln", "by-engine"))
    with machine(folder, 5240, store, kept) as (project, registry):
        project.env |= {"TORCHKILN_REPOSITORY": theirs, "TORCHKILN_LAYERS": "engine"}
        project.docker("pull", BASE)
        report("Cold build and push, with the engine's layers", f"{torchkiln(project, registry).seconds:.1f} s", "", "")
    with machine(folder, 5240, store, kept) as (project, _):
        project.docker("pull", BASE)
        pull_ours, pull_theirs = (partial(project.docker, "pull", f"{name}:row") for name in (ours, theirs))
        pulls = [timed(pull_ours)]
        project.docker("rmi", f"{ours}:row")  # or the second would find the layers that the two share
        pulls.append(timed(pull_theirs))
        pull_ours()
        report_near("Pull, beside the engine's layers", *pulls, "{:.1f} s")
        imports = import_times(project, f"{ours}:row", f"{theirs}:row")
        report_near("`import torch`, beside the engine's layers", *imports, "{:.2f} s")
    manifests = [registry_get(name, "manifests/row").json() for name in (ours, theirs)]
    sizes = [sum(layer["size"] for layer in manifest["layers"]) / 1e6 for manifest in manifests]
    report_near("Size, beside the engine's layers", *sizes, "{:.0f} MB")


def measure_wheels(folder):
    (row,) = load(Path(folder, "versions.toml"))
    with tempfile.TemporaryDirectory() as scratch:
        downloader, python = Downloader(host_network(row), Path(folder, "ca.pem")), Python(10, "", 36, "x86_64")

        def download(pin):
            downloader.download(downloader.find(pin, python), pin, path := Path(scratch, pin.name), lambda _: None)
            path.unlink()

        with ThreadPoolExecutor(WORKERS) as pool:
            seconds = timed(lambda: list(pool.map(download, current_lock(row).pins)))
        report("The limit: to download the wheels", f"{seconds:.1f} s", "", "")

        write_huge_wheel(Path(scratch, FILENAME), 5_000_000_000)
        peak = Project(scratch).call(sys.executable, "-c", MAKE_LAYER, FILENAME).expect(0).out
        report_memory("Peak memory for a wheel with a file of 5 GB", int(peak))


def measure_source(options):
    runs = [measure_rebuilds(*options.source_ports) for _ in range(options.repeats)]
    first, again, baseline = (Cost(statistics.median(times), 0) for times in zip(*runs, strict=True))
    report(f"First build and push with {PACKAGE}", f"{first.seconds:.1f} s", "", "")
    report_speed("Then one more small package, on a fresh engine", again, baseline, 1)


def report_layers(first, again):
    same = sum(one == other for one, other in zip(first, again, strict=True))
    report(
        "Large layers with the same diff id, with no cache",
        f"{same} of {len(first)}",
        "",
        "",
        "all",
        0 < same == len(first),
    )


def measure_plan(folder):
    def seconds(rows):
        values = json.dumps([str(number) for number in range(rows)])
        project = Project(folder).write(
            f"{rows}.toml", f'[[matrix]]\ncuda = "11.7"\ntorch = "2.0.0"\nvars = {{ n = {values} }}\n'
        )
        return statistics.median(timed(lambda: project.run("plan", f"--file={rows}.toml").expect(0)) for _ in range(5))

    hundred, thousand = seconds(100), seconds(1000)
    ratio = f"{thousand / hundred:.1f}× the time for 100 rows"
    report(
        "`plan` for 1,000 rows",
        f"{thousand:.2f} s",
        "",
        ratio,
        "under 2 s, 10× or less",
        thousand < min(2, 10 * hundred),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all if none is given")
    parser.add_argument("--repeats", type=int, default=3, help="how many runs each time is the median of")
    parser.add_argument("--times-only", action="store_true", help="leave out the cases that need more engines")
    parser.add_argument("--source-ports", type=int, nargs=2, default=[5240, 5244], help="of that part's two sandboxes")
    parser.add_argument("--quick", action="store_true", help="short for: wheels classic --repeats 1 --times-only")
    options = parser.parse_args()
    if options.quick:
        options.parts, options.repeats, options.times_only = options.parts or ["wheels", "classic"], 1, True
    if set(options.parts) - set(PARTS) or options.repeats < 1:
        parser.error(f"the parts are {', '.join(PARTS)}, and --repeats is 1 or more")
    with tempfile.TemporaryDirectory() as folder:
        project = Project(folder).write(
            "versions.toml", MATRIX.replace('"2.0.0"', '["2.0.0", "2.0.1"]').replace('tags = "row"', "")
        )
        project.write("ca.pem", ca_bundle())
        project.write("first.txt", lock := (ROOT / "locks/cuda11.7-torch2.0.0.txt").read_text())
        project.write("locks/cuda11.7-torch2.0.0.txt", lock).run("lock").expect(0)
        project.write("versions.toml", MATRIX)
        for part in options.parts or PARTS:
            print(f"\n## {part}\n\n| Case | torchkiln | Baseline | Ratio | Target |\n|---|---|---|---|---|", flush=True)
            if part == "plan":
                measure_plan(folder)
            elif part == "wheels":
                measure_wheels(folder)
            elif part == "source":
                measure_source(options)
            else:
                measure_store(folder, part, options)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
