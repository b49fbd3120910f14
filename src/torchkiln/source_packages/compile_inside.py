"""Runs in a build: compiles /src into a wheel, as /run/compile.json says.

It leaves the log, result.json and any wheel in /compiled. A failed compile does not fail the step, as the builder would
then hand over no log. With the argument `nvcc`, it only writes the version of the base's nvcc there.
"""

from __future__ import annotations

import base64
import hashlib
import importlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

OUT, SOURCE, TOOLKIT = Path("/compiled"), Path("/src"), Path("/run/toolkit")
SITE = Path(sysconfig.get_path("purelib"))
NINJA_COUNT = re.compile(rb"\s*\[(\d+/\d+)\] ")
# Without ninja, setuptools prints each command as it starts it, and no total.
COMMAND = re.compile(rb"\s*\S*(g\+\+|gcc|c\+\+|nvcc) .* -c \S+\.(cu|cpp|cc|c) ")
KILLED = re.compile(
    rb"Killed signal terminated|internal compiler error: Killed|^\s*Killed\s*$|died due to signal 9|\[code=137\]"
    rb"|exit (code|status):? (-9|137)\b|virtual memory exhausted|cc1plus: out of memory|error: out of memory"
    rb"|Memory allocation failure|std::bad_alloc'"
)
NEWER_STANDARD = """\
#!/bin/sh
for word do
  shift
  case $word in -std=c++1[147] | -std=gnu++1[147]) word=${{word%??}}20 ;; esac
  set -- "$@" "$word"
done
exec {compiler} "$@"
"""
MOST_ECHOED = 1_000_000  # bytes. The builder cuts a step's output off at 2 MB, and the count must get through.


def find_nvcc() -> Path | None:
    homes = [TOOLKIT, Path(sys.prefix, "cuda"), Path(os.environ.get("CUDA_HOME", "")), Path("/usr/local/cuda")]
    found = [*(home / "bin" / "nvcc" for home in homes), *map(Path, filter(None, [shutil.which("nvcc")]))]
    return next((path for path in found if path.is_absolute() and path.is_file()), None)


def version_of(nvcc: Path | None) -> str:
    said = subprocess.run([str(nvcc), "--version"], stdout=subprocess.PIPE, text=True).stdout if nvcc else ""
    return "".join(re.findall(r"release (\d+\.\d+)", said)[:1])


def cuda_env(cuda: str) -> dict[str, str]:
    sys.path.insert(0, "/run/torchkiln")
    importlib.import_module("finish").complete_toolkit()
    nvcc = find_nvcc()
    if nvcc is None or version_of(nvcc) != cuda:
        found = f"nvcc {version_of(nvcc)}" if nvcc else "no nvcc"
        sys.exit(f"torchkiln-error: The compile has {found}, and needs {cuda}. Set `toolkit` to an image with that.")
    home = nvcc.parents[1]
    return {
        "CUDA_HOME": str(home),
        "PATH": extended("PATH", [Path(sys.prefix, "bin"), home / "bin"]),
        # torch's own wheels have the headers of cuDNN, NCCL and any other library that the toolkit lacks.
        "CPLUS_INCLUDE_PATH": extended("CPLUS_INCLUDE_PATH", sorted(SITE.glob("nvidia/*/include"))),
        "LIBRARY_PATH": extended("LIBRARY_PATH", [home / "lib64" / "stubs"]),
    }


def torch_needs_cxx20() -> bool:
    with suppress(OSError):
        return b"#error C++20" in (SITE / "torch/include/ATen/ATen.h").read_bytes()
    return False


def cxx20_env(env: dict[str, str], folder: Path) -> dict[str, str]:
    """Return variables that turn C++17 into C++20. Many packages ask for the standard that torch once used."""
    folder.mkdir()
    for name in ("c++", "g++", "gcc"):
        compiler = shutil.which(name, path=env["PATH"])
        if compiler:
            (folder / name).write_text(NEWER_STANDARD.format(compiler=shlex.quote(compiler)))
            (folder / name).chmod(0o755)
    return {"PATH": f"{folder}:{env['PATH']}", "NVCC_APPEND_FLAGS": f"{env.get('NVCC_APPEND_FLAGS', '')} -std=c++20"}


def extended(variable: str, folders: list[Path]) -> str:
    return ":".join(filter(None, [*map(str, folders), os.environ.get(variable)]))


def numbers_in(*paths: str) -> list[int]:
    found = []
    for path in paths:
        with suppress(OSError):
            found += [int(word) for word in Path(path).read_text().split() if word.isdigit()]
    return found


def job_count(gb_per_job: float, cores: int, memory: int) -> int:
    return max(1, min(cores, int(memory / (gb_per_job * 1e9))))


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    v1 = "/sys/fs/cgroup/cpu/cpu.cfs_"
    for quota in (numbers_in("/sys/fs/cgroup/cpu.max"), numbers_in(f"{v1}quota_us", f"{v1}period_us")):
        if len(quota) == 2:  # with no limit, there is only the period
            cores = min(cores, -(-quota[0] // quota[1]))
    return cores


def usable_memory() -> int:
    available = re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
    limits = numbers_in("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
    return min([*(int(kibibytes) * 1024 for kibibytes in available), *limits], default=0)


def source_folder(settings: dict[str, Any]) -> Path:
    folder = SOURCE
    if settings["is_archive"]:
        archive, folder = SOURCE / "archive", SOURCE / "unpacked"
        shutil.unpack_archive(str(archive), str(folder), "zip" if zipfile.is_zipfile(archive) else "tar")
        tops = list(folder.iterdir())
        folder = tops[0] if len(tops) == 1 and tops[0].is_dir() else folder
    return folder / str(settings["subdirectory"])


def run_pip(arguments: list[str], env: dict[str, str], log: IO[bytes]) -> tuple[int, bool]:
    """Run `pip wheel`, and return its exit code and whether a compiler was killed."""
    command = [sys.executable, "-m", "pip", "wheel", "--verbose", "--no-build-isolation", "--no-deps", "--no-index"]
    command += ["--no-cache-dir", "--disable-pip-version-check", "--wheel-dir", "/tmp/built", *arguments]
    was_killed, has_ninja, started = False, False, 0
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        for line in process.stdout or ():
            log.write(line)
            was_killed = was_killed or bool(KILLED.search(line))
            count = NINJA_COUNT.match(line)
            if count:
                has_ninja = True
                print("torchkiln-count", count.group(1).decode(), flush=True)
            elif COMMAND.match(line) and not has_ninja:
                started += 1
                print("torchkiln-count", started, flush=True)
            if log.tell() < MOST_ECHOED:
                sys.stdout.buffer.write(line)
                sys.stdout.buffer.flush()
    return process.returncode, bool(process.returncode) and (was_killed or process.returncode == -9)


def copy_with_stamp(wheel: Path, stamp: dict[str, object]) -> None:
    """Copy the wheel with a stamp, which tells the gate what it was compiled for."""
    text = json.dumps(stamp).encode()
    digest = base64.urlsafe_b64encode(hashlib.sha256(text).digest()).decode().rstrip("=")
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(OUT / wheel.name, "w") as target:
        for info in source.infolist():
            content = source.read(info)
            if re.fullmatch(r"[^/]+\.dist-info/RECORD", info.filename):
                name = info.filename[: -len("RECORD")] + "torchkiln.json"
                target.writestr(zipfile.ZipInfo(name), text)
                content = f"{name},sha256={digest},{len(text)}\n".encode() + content
            target.writestr(info, content)


def main() -> None:
    settings = json.loads(Path("/run/compile.json").read_bytes())
    env = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    env.update(PYTHONUNBUFFERED="1", PYTHONDONTWRITEBYTECODE="1", PIP_CONFIG_FILE=os.devnull)
    if os.path.exists("/run/secrets/torchkiln-ca"):
        env.update(
            dict.fromkeys(["SSL_CERT_FILE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE"], "/run/secrets/torchkiln-ca")
        )
    if settings["cuda"]:
        env.update(cuda_env(settings["cuda"]))
    own = settings["env"]
    arguments = [*(f"--config-settings={each}" for each in settings["config_settings"]), str(source_folder(settings))]
    env.update(own)
    if torch_needs_cxx20() and not own.get("TORCHKILN_KEEP_STD"):
        env.update(cxx20_env(env, Path("/tmp/compilers")))
    is_chosen = own.get("MAX_JOBS", "").isdigit()
    jobs = int(own["MAX_JOBS"]) if is_chosen else job_count(settings["gb_per_job"], usable_cores(), usable_memory())
    with (OUT / "log").open("wb") as log:
        while True:
            log.write(f"Compiling with MAX_JOBS={jobs}\n".encode())
            limited = {"CMAKE_BUILD_PARALLEL_LEVEL": str(jobs), **env, "MAX_JOBS": str(jobs)}
            code, was_killed = run_pip(arguments, limited, log)
            if not was_killed or is_chosen or jobs == 1:
                break
            jobs //= 2  # ninja goes on from the objects that it has
    if code == 0:
        copy_with_stamp(next(Path("/tmp/built").glob("*.whl")), settings["stamp"])
    shutil.rmtree("/tmp/built", ignore_errors=True)
    (OUT / "result.json").write_text(json.dumps({"jobs": jobs, "was_killed": was_killed}))


if __name__ == "__main__":
    OUT.mkdir()
    if sys.argv[1:] == ["nvcc"]:
        (OUT / "nvcc").write_text(version_of(find_nvcc()))
    else:
        main()
