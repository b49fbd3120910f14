"""From the gate's listing to an SBOM, and from a finding to its remedy."""

import json
import subprocess
import sys
from datetime import datetime, timezone

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

from support.project import Project
from torchkiln import load
from torchkiln.lock.file import Lock, Pin
from torchkiln.sbom.packages import Package, packages_in
from torchkiln.sbom.scanners import Vulnerability, remedy
from torchkiln.sbom.writing import sbom_text

HASH = "a" * 64


def written(listing, *pins):
    facts = ("example.com/team/pytorch", f"sha256:{HASH}", listing.split(), pins, "3.10.15", datetime.now(timezone.utc))
    text = sbom_text(*facts)
    assert sbom_text(*facts) == text
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    return text, {component["name"]: component for component in json.loads(text)["components"]}


def test_only_the_locked_version_has_the_locks_hashes():
    pins = [Pin("torch", "2.0.0", (HASH,)), Pin("numpy", "1.26.4", (HASH,)), Pin("absent", "1", (HASH,))]
    text, components = written("pypi|torch|2.0.0+cu117||| pypi|numpy|2.0||| pypi|odd|not.a.version|||", *pins)
    assert components["torch"]["hashes"] == [{"alg": "SHA-256", "content": HASH}]
    assert components["torch"]["purl"] == "pkg:pypi/torch@2.0.0%2Bcu117"
    assert "hashes" not in components["numpy"] and "absent" not in components
    assert [each.name for each in packages_in(text.encode()) if each.is_locked] == ["torch"]


def test_system_packages_name_their_source_and_distribution():
    text, components = written("os|debian|12||| deb|zlib1g|1:1.2-1+b1|amd64|zlib|1:1.2-1 noise pypi||||| a|b")
    assert components["zlib1g"]["purl"].startswith("pkg:deb/debian/zlib1g@1:1.2-1%2Bb1?arch=amd64&distro=debian-12&")
    assert packages_in(text.encode())[0] == Package("deb", "zlib1g", "1:1.2-1+b1", "zlib")

    rpms = "rpm|openssl-libs|1:1.1.1k-14.el8|x86_64|openssl-1.1.1k-14.el8.src.rpm| rpm|gpg-pubkey|0:a-b|(none)|(none)|"
    text, components = written(f"os|almalinux|8.10||| {rpms}")
    assert "epoch=1&upstream=openssl-1.1.1k-14.el8.src.rpm" in components["openssl-libs"]["purl"]
    assert Package("rpm", "openssl-libs", "1.1.1k-14.el8", "openssl") in packages_in(text.encode())


def test_a_run_imports_the_library_only_to_write():
    code = "import sys, torchkiln.cli.commands.run, torchkiln.cli.commands.status; sys.exit('cyclonedx' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("kind", "package", "fixed_in", "pinned", "action", "said"),
    [
        ("pypi", "pillow", (), "1.0", "none", "no fix"),
        ("deb", "libssl3", ("2",), "1.0", "rebuild", "the base"),
        ("pypi", "from-the-dockerfile", ("2",), "1.0", "rebuild", "not in the lock"),
        ("pypi", "Pillow", ("2",), "1.0", "upgrade", "lock --upgrade"),
        ("pypi", "pillow", ("2",), "1.5", "upgrade", "lock --upgrade"),
        ("pypi", "pillow", ("0.9.1", "2"), "2.1", "rebuild", "the lock has moved"),
        ("pypi", "torch", ("2.6.0",), "1.0", "edit", "newer torch"),
        ("pypi", "nvidia-cudnn-cu11", ("9",), "1.0", "edit", "newer torch"),
        ("pypi", "numpy", ("2.1",), "1.0", "edit", "torch 2.0.0 has numpy<2"),
        ("pypi", "capped", ("3.0",), "1.0", "edit", "the row has capped"),
        ("pypi", "compiled", ("2",), "1.0", "edit", "`source_packages` has compiled==1.0"),
        ("pypi", "ours", ("2",), "1.0", "edit", "a newer source"),
        ("pypi", "capped", ("1.1", "3.0"), "1.0", "upgrade", "lock --upgrade"),
    ],
)
def test_what_would_fix_a_finding(tmp_path, kind, package, fixed_in, pinned, action, said):
    settings = 'packages = ["capped>=1,<2"]\nsource_packages = ["compiled==1.0", "ours @ https://example.com/a.tar.gz"]'
    Project(tmp_path).write("versions.toml", f'[[matrix]]\ncuda = "11.7"\ntorch = "2.0.0"\n{settings}')
    (row,) = load(tmp_path / "versions.toml")
    locked = ["pillow", "torch", "nvidia-cudnn-cu11", "numpy", "capped", "compiled"]
    lock = Lock({}, tuple(Pin(name, pinned, ()) for name in locked))
    found = remedy(Vulnerability("CVE-0", "high", kind, package, "1.0", fixed_in), row, lock, locked)
    assert found.action == action and said in found.advice
