"""Mutates samples for the parsers that torchkiln has of its own. Each must give a result or a ConfigError.

The unit tests run 200 inputs each. For a longer run, which also reports slow inputs:

    python tests/support/fuzz.py --seconds 180 [--seed 2] [PARSER ...]
"""

import argparse
import itertools
import random
import sys
import tempfile
import time
import traceback
from pathlib import Path

from torchkiln import load
from torchkiln.building.spec import build_spec
from torchkiln.dockerfile.secrets import parse_secret, secret_files
from torchkiln.errors import ConfigError
from torchkiln.lock.file import parse_lock
from torchkiln.matrix import templates

ROW = 'dockerfile = "Dockerfile"\n[[matrix]]\ncuda = "11.7"\ntorch = "2.0.0"\n'
SLOW_SECONDS = 2
PIECES = [*"{}[]()<>$:@/\\.-+*?!^~#%=,;'\"` \t\r\n\0é٣\u2028\ufeff", "**", "..", "${", "<<", "\\\n", "9" * 30, "a"]


def write(folder, name, text):
    (folder / name).write_text(text, encoding="utf-8", newline="")


def locks(text, folder):
    lock = parse_lock(text)
    assert parse_lock(str(lock)) == lock


def requirement_files(text, folder):
    write(folder, "requirements.txt", text)
    packages_of(folder, 'requirements = "requirements.txt"')


def pyprojects(text, folder):
    write(folder, "pyproject.toml", text)
    packages_of(folder, 'requirements = "pyproject.toml"\nextras = "x"\ngroups = "g"')


def pylocks(text, folder):
    write(folder, "pylock.toml", text)
    packages_of(folder, 'requirements = "pylock.toml"')


def packages_of(folder, settings):
    write(folder, "versions.toml", f'{settings}\n[[matrix]]\ncuda = "11.7"\ntorch = "2.0.0"\n')
    (row,) = load(folder / "versions.toml")
    for each in [*row.packages, *row.dependencies.constraints, *row.dependencies.overrides]:
        assert not each.startswith("-") and "\n" not in each


def context_of(folder, dockerfile, ignore):
    (folder / "src" / ("a" * 60)).mkdir(parents=True, exist_ok=True)
    files = {"Dockerfile": dockerfile, ".dockerignore": ignore, "src/a.py": "", "token": "secret"}
    for name, text in {**files, "versions.toml": f'secrets = "id=token"\n{ROW}'}.items():
        write(folder, name, text)
    (row,) = load(folder / "versions.toml")
    entries = build_spec(row, None).context.entries
    assert "token" not in entries
    assert not any(".." in name.split("/") or name.startswith("/") for name in entries)


def dockerfiles(text, folder):
    context_of(folder, text, "")


def dockerignores(text, folder):
    context_of(folder, "FROM scratch\nCOPY . /\n", text)


def secrets(text, folder):
    secret = parse_secret(text)
    if text.isprintable():  # versions.toml takes no other
        assert parse_secret(str(secret)) == secret
    secret_files(folder, [text])


def template_values(text, folder):
    values = dict.fromkeys([*templates.AXES, *templates.STAMPS, "os"], "2.8.0")
    templates.check_names(text, ["os"])
    assert len(templates.render(text, values.__getitem__)) <= templates.MAX_LENGTH


LOCK = f"""# torchkiln lock, format 1, 2 pins.
# for {{"cuda": "11.3", "flavor": "runtime", "python": "3.10", "torch": "1.12.0", "packages": \
["a[b] @ https://a.example/a.whl ; os_name == 'posix'", "torch>=1,<2"]}}
a @ https://a.example/a.whl \\\n    --hash=sha256:{"a" * 64} \\\n    --hash=sha256:{"b" * 64}\n    # 1 bytes
torch==1.12.0+cu113 \\\n    --hash=sha256:{"c" * 64}\n    # 2 bytes, from the torch index, cu113
"""
PYPROJECT = """[project]
name = "p"
requires-python = ">=3.8"
dependencies = ["a[b]>=1 ; os_name == 'posix'", "torch==2.1.0", "c", "p[x]"]
optional-dependencies.x = ["d"]
[dependency-groups]
g = [{ include-group = "h" }]
h = ["e"]
[tool.uv]
override-dependencies = ["a==2"]
workspace.members = ["*"]
sources = { c = { path = "." }, d = [{ url = "https://a.example/d.zip", marker = "os_name != 'nt'" }] }
"""
PYLOCK = """lock-version = "1.0"
requires-python = ">=3.8"
packages = [
  { name = "a", version = "1.0", marker = "'x' not in extras", wheels = [{ hashes = { sha256 = "ab" } }] },
  { name = "torch", archive = { url = "https://a.example/torch-2.1.0-py3-none-any.whl" } },
]
"""
PARSERS = {
    "locks": (locks, [LOCK]),
    "requirements": (
        requirement_files,
        [
            "a[b,c]>=1.0,<2 ; python_version < '3.11' and (os_name == 'posix')  # why\n-r requirements.txt\n",
            "torch==2.0.0+cu117 ; platform_machine in 'x86_64' \\\n --hash=sha256:ab\n",
            "a @ https://a.example:443/a.zip#sha256=ab\nhttps://a.example/torch-2.0.0%2Bcu117-py3-none-any.whl\n",
            "-e .[a] ; os_name == 'posix'\n-c requirements.txt\ntorchvision==0.1+cpu -f https://a.example/whl/cpu\n",
        ],
    ),
    "pyproject": (pyprojects, [PYPROJECT]),
    "pylock": (pylocks, [PYLOCK]),
    "dockerfile": (
        dockerfiles,
        [
            "# syntax=docker/dockerfile:1\nARG V=1.2 B=a:$V\nARG V=$V$V\nFROM ${B%%.*}${V/*.*/x} AS a\nCOPY . /\n",
            'FROM torchkiln\nARG A=src\nENV B="${A:-x}" C=d\nCOPY --chown=1 $B/*.p[xy] \\\n ../x /\nADD ["src", "/"]\n',
            "FROM a\nFROM torchkiln\nRUN --mount=from=0,target=/a --mount=src=src,target=/b <<-E\n\ta\nE\nONBUILD A\n",
        ],
    ),
    "dockerignore": (dockerignores, ["# why\n**/*.py[cod]\n/src/\n!src/**/a.p?\n", "*\n!token\n*a*a*b\n[^a-c]\\*x\n"]),
    "secrets": (secrets, ["id=a,src=~/b", 'type=env,"id=a,""b",source=C,env=D']),
    "templates": (template_values, ["{torch:short:nodot}-cu{ cuda }{{x}}-{os:major}-{sha:full}"]),
}


def mutated(text, rng, longest):
    for _ in range(rng.randint(1, 4)):
        start = rng.randint(0, len(text))
        end = min(len(text), start + rng.choice([0, 1, 1, 2, 5, 12, 40]))
        piece = rng.choice([text[start:end], "", rng.choice(PIECES), text[rng.randint(0, len(text)) :][:12]])
        # A long run of one piece is what finds quadratic time and deep recursion.
        length = rng.choice([100, longest // 100, longest]) if rng.random() < 0.05 else 0
        text = text[:start] + piece * (1 + length // (len(piece) + 1)) + text[end:]
    return text


def inputs(name, seed, longest):
    rng = random.Random(seed)
    while True:
        yield mutated(rng.choice(PARSERS[name][1]), rng, longest)


def accepts(name, text, folder):
    try:
        PARSERS[name][0](text, folder)
    except ConfigError:
        return False
    return True


def fuzz(name, seed, seconds, folder):
    """Counts the findings, and leaves each one's input in `folder`."""
    deadline, findings, slowest = time.monotonic() + seconds, 0, 0.0
    texts = itertools.takewhile(lambda _: time.monotonic() < deadline, inputs(name, seed, 200_000))
    for number, text in enumerate(texts, start=1):
        started, problem = time.process_time(), ""
        try:
            accepts(name, text, folder / "work")
        except Exception:
            problem = traceback.format_exc(limit=-2)[-600:]
        took = time.process_time() - started
        slowest = max(slowest, took)
        if problem or took > SLOW_SECONDS:
            findings += 1
            write(folder, f"{name}-{number}", text)
            print(f"{folder}/{name}-{number}: {took:.1f} s {problem}", flush=True)
    print(f"{name}: {number:,} inputs, {findings} findings, the slowest {slowest:.2f} s", flush=True)
    return findings


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parsers", nargs="*", default=list(PARSERS), metavar="PARSER", help=", ".join(PARSERS))
    parser.add_argument("--seconds", type=float, default=180, help="for each parser")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    scratch = Path(tempfile.mkdtemp(prefix="torchkiln-fuzz-"))
    (scratch / "work").mkdir()
    sys.exit(bool(sum(fuzz(name, options.seed, options.seconds, scratch) for name in options.parsers)))
