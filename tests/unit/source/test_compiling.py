"""The script that compiles, and what is made of its log."""

import subprocess
from pathlib import Path

import pytest

from torchkiln.progress import Step
from torchkiln.source_packages.compile_inside import COMMAND, KILLED, cxx20_env, job_count
from torchkiln.source_packages.compiling import Counting, compile_failure
from torchkiln.source_packages.known_packages import needs_of

AROUND = """\
  [1/2] nvcc -c a.cu
  a.cu(1): warning #177-D: variable "error" was declared but never referenced
  FAILED: [code=2] a.o
  {}
  ninja: build stopped: subcommand failed.
  RuntimeError: Error compiling objects for extension
  error: subprocess-exited-with-error
"""


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ('/src/a.cu(7): error: expected a ";"', "correct it"),
        ("a.cpp:3:10: fatal error: THC/THC.h: No such file or directory", "another torch"),
        ('a.cu(9): error: no suitable conversion from "const at::Deprecated" to "c10::ScalarType"', "another torch"),
        ("a.cpp:3:10: fatal error: libaio.h: No such file or directory", "It needs libaio.h."),
        ("/usr/bin/ld: cannot find -laio: No such file or directory", "It needs aio."),
        ("nvcc fatal   : Unsupported gpu architecture 'compute_70'", "target_gpus"),
        ("ModuleNotFoundError: No module named 'psutil'", 'build_requires = ["psutil"]'),
        ("ERROR: Package 'a' requires a different Python: 3.9.1 not in '>=3.10'", "try a release"),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'git'", 'apt = ["git"]'),
        ("urllib.error.URLError: <urlopen error [Errno -3] Temporary failure in name resolution>", "network = true"),
    ],
)
def test_the_first_error_and_its_cause(error, cause):
    failure = compile_failure("a", AROUND.format(error), Path("a.log"), was_killed=False, jobs=2)
    assert (failure.exit_code, failure.message, failure.output) == (1, f"a did not compile: {error}", error)
    assert cause in failure.hint and "a.log" in failure.hint
    assert not KILLED.search(error.encode())


@pytest.mark.parametrize(
    "line",
    [
        b"  c++: fatal error: Killed signal terminated program cc1plus\n",
        b"  Killed\n",
        b"  nvcc error   : 'cicc' died due to signal 9 (Kill signal)\n",
        b"  FAILED: [code=137] a.o\n",
    ],
)
def test_a_killed_compiler_is_seen(line):
    assert KILLED.search(line)


@pytest.mark.parametrize(("cores", "gigabytes", "jobs"), [(4, 16, 1), (64, 64, 7), (8, 500, 8), (2, 1, 1)])
def test_the_jobs_fit_memory_and_cores(cores, gigabytes, jobs):
    assert job_count(needs_of("flash-attn").gb_per_job, cores, gigabytes * 10**9) == jobs


def test_flash_attn_gets_the_families_that_it_has():
    assert needs_of("flash-attn").env_for([(7, 5), (8, 0), (8, 6), (12, 0)])["FLASH_ATTN_CUDA_ARCHS"] == "80;120"


def test_an_older_standard_gives_way_to_the_one_that_torch_demands(tmp_path):
    (tmp_path / "g++").write_text('#!/bin/sh\nprintf "%s|" "$@"\n')
    (tmp_path / "g++").chmod(0o755)
    env = cxx20_env({"PATH": str(tmp_path), "NVCC_APPEND_FLAGS": "-O1"}, tmp_path / "new")
    said = subprocess.check_output(["g++", "-std=c++17", "a b", "-std=gnu++14", "-std=c++23"], env=env, text=True)
    assert (said, env["NVCC_APPEND_FLAGS"]) == ("-std=c++20|a b|-std=gnu++20|-std=c++23|", "-O1 -std=c++20")


def test_ninjas_count_is_shown():
    step, shown = Step(), []
    step.report = lambda *arguments: shown.append(arguments)
    for line in ("#9 1.5 [1/4] nvcc", "#9 12.50 torchkiln-count 1/4", "#9 13.1 torchkiln-count 2"):
        Counting(step, "a").log(line)
    assert shown == [("a [1/4]", 0.25), ("a, file 2",)]
    assert COMMAND.match(b"  g++ -O2 -I csrc -c csrc/basis.cpp -o basis.o") and not COMMAND.match(b"  g++ -shared a.o")
