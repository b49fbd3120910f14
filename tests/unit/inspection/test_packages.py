"""What the probe reads from installed packages, in a made-up site-packages."""

import os
import sys
from pathlib import Path

import pytest

from torchkiln.gate.probe import distributions, imports, system, tools

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path)])

    def install(name, files=(), requires=(), version="1.0", installer="pip", requested=False, contents="a"):
        folder = tmp_path / f"{name.replace('-', '_')}-{version}.dist-info"
        folder.mkdir()
        (folder / "RECORD").write_text("".join(f"{path},sha256={contents},1\n" for path in files))
        (folder / "METADATA").write_text("".join(f"Requires-Dist: {line}\n" for line in requires))
        (folder / "INSTALLER").write_text(installer)
        if requested:
            (folder / "REQUESTED").touch()
        return distributions.installed()[name]

    return install


@pytest.mark.parametrize(
    ("name", "files", "modules"),
    [
        ("opencv-python", ["cv2/__init__.py", "cv2/gapi/__init__.py", "opencv_python.libs/libQt5.so.5"], ["cv2"]),
        ("pyyaml", ["_yaml/__init__.py", "yaml/__init__.py"], ["yaml"]),
        ("protobuf", ["google/protobuf/__init__.py", "google/_upb/_message.abi3.so"], ["google.protobuf"]),
        ("sympy", ["isympy.py", "sympy/__init__.py", "../../../bin/isympy"], ["sympy"]),
        ("a-tool", ["tool.py", "tests/__init__.py", "examples/__init__.py", "setup.py"], ["tool"]),
        ("fused", ["fused_ops.cpython-310-x86_64-linux-gnu.so"], ["fused_ops"]),
        ("transformers", ["transformers/__init__.py"], ["transformers"]),
        (
            "transformers",
            ["transformers/__init__.py", "transformers/modeling_utils.py"],
            ["transformers", "transformers.modeling_utils"],
        ),
        ("types-requests", ["requests-stubs/__init__.pyi"], []),
    ],
)
def test_the_modules_that_users_import(install, name, files, modules):
    assert install(name, files).modules() == modules


def test_an_editable_install_is_imported_by_its_top_level_or_else_its_name(install, tmp_path):
    app = install("my-app", ["__editable___my_app_1_finder.py"])
    Path(app.folder, "direct_url.json").write_text('{"dir_info": {"editable": true}}')
    (tmp_path / "my_app.py").touch()
    assert app.modules() == ["my_app"]
    Path(app.folder, "top_level.txt").write_text("other\n")
    assert app.modules() == ["other"]


def test_the_packages_that_are_imported(install):
    requires = ["by-pip", "by-uv", "of-the-row", "timm", "tested", "transformers", "plain"]
    install("app", requires=[*requires, 'app-binary; extra == "binary"'], installer="uv")
    install("app-binary", requested=True)
    install("left-behind")
    install("by-pip", requested=True)
    install("by-uv", installer="uv", requested=True)
    install("of-the-row", installer="uv", requested=True)
    install("timm", requires=["torch (>=1.7)"])
    install("transformers", requires=['torch>=2; extra == "torch"'])
    install("tested", requires=['torch; extra == "test"'])
    install("plain")
    install("of-debian", installer="")
    installed = distributions.installed()
    chosen = imports.chosen(installed, imports.asked_for(installed, ["of-the-row", "for-windows"]))
    assert {each.name for each in chosen} == {"app", "by-pip", "of-the-row", "timm", "transformers"}


def test_one_import_cannot_spoil_another(tmp_path, monkeypatch):
    sources = {
        "crashes": "import faulthandler, os; faulthandler.disable(); os.abort()",
        "hangs": "import time; time.sleep(600)",
        "hides": "try: import lost\nexcept ImportError as e: raise RuntimeError('See our site.') from e",
        "works": "import sys; assert sys.argv == ['']",
    }
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    *_, last = imports.try_each(dict.fromkeys(sources, "package"), seconds=3)
    errors = {each["module"]: each["error"] for each in last["imports"]}
    assert errors.pop("crashes").startswith("it died of SIGABRT")
    hidden = "RuntimeError: See our site. (from ModuleNotFoundError: No module named 'lost')"
    assert errors == {"hangs": "it hung", "hides": hidden, "works": None}


def test_only_different_code_in_one_place_is_a_clash(install):
    shared = ["nvidia/__init__.py", "tests/test_a.py", "jupyter.py", "one/README.md"]
    install("one", [*shared, "cv2/core.py"], contents="1")
    install("slim", ["cv2/core.py"], contents="1")
    install("two", shared, contents="2")
    assert distributions.clashes() == []
    install("headless", ["cv2/core.py"], contents="3")
    install("two", version="2.0")
    assert distributions.clashes() == [
        {"distributions": ("two==1.0", "two==2.0"), "path": None},
        {"distributions": ("headless==1.0", "one==1.0"), "path": "cv2/core.py"},
    ]


@pytest.mark.parametrize(
    ("start", "mode", "why"),
    [
        (f"#!{sys.executable}\n", 0o755, None),
        ('#!/bin/sh\n\'\'\'exec\' "$(dirname -- "$0")"/\'python\' "$0" "$@"\n', 0o755, None),
        ("#!/build/bin/python\n", 0o755, "names '/build/bin/python', which is not there"),
        ("#!/usr/bin/env python2.1\n", 0o755, "names 'python2.1', which is not there"),
        ("#!/bin/sh\n'''exec' '/a b/python' \"$0\" \"$@\"\n", 0o755, "names '/a b/python', which is not there"),
        ("#!/bin/sh\r\n", 0o755, "names '/bin/sh\\r', which is not there"),
        (f"#!{sys.executable}\n", 0o644, "is not executable"),
        ("#!TMP/python3\n", 0o755, "names TMP/python3, which has no torch"),
    ],
)
def test_a_script_that_cannot_start(tmp_path, monkeypatch, start, mode, why):
    for name, text in {"torchrun": start.replace("TMP", str(tmp_path)), "python3": "#!/bin/sh\nexit 1"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(mode)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert tools.dead_scripts([]).get(str(tmp_path / "torchrun")) == (why and why.replace("TMP", str(tmp_path)))


def test_a_cache_goes_by_the_variable_that_moves_it(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": "/dev/null", "TORCH_HOME": f"{tmp_path}/to/be/made"})
    closed = system.describe_user(["triton"])["closed_caches"]
    assert closed == {
        "TORCH_EXTENSIONS_DIR": "/dev/null/.cache/torch_extensions",
        "TRITON_CACHE_DIR": "/dev/null/.triton/cache",
    }


def test_a_python_with_no_certificate_or_a_bundle_that_is_gone(tmp_path, monkeypatch):
    (tmp_path / "ab12cd34.0").symlink_to("gone.pem")
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    monkeypatch.setenv("SSL_CERT_FILE", "/run/gone")
    assert system.certificates() == {"dangling_variables": ["SSL_CERT_FILE"], "trusts_any": False}
    (tmp_path / "gone.pem").touch()
    assert system.certificates()["trusts_any"]
