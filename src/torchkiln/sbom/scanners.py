"""Runs grype or trivy on an SBOM, and gives their findings in one form."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from torchkiln.errors import ConfigError, MachineError
from torchkiln.sbom.packages import kind_of
from torchkiln.wording import listed, quoted

SCANNERS = ("grype", "trivy")
LEVELS = ("unknown", "negligible", "low", "medium", "high", "critical")


@dataclass(frozen=True)
class Vulnerability:
    id: str
    severity: str  # one of LEVELS
    kind: str  # the type of the package's purl
    package: str
    version: str
    fixed_in: tuple[str, ...]


class _GrypeFix(BaseModel):
    versions: list[str] | None = None


class _GrypeAdvisory(BaseModel):
    id: str
    severity: str = ""
    fix: _GrypeFix = _GrypeFix()


class _GrypeArtifact(BaseModel):
    name: str
    version: str
    purl: str = ""


class _GrypeMatch(BaseModel):
    vulnerability: _GrypeAdvisory
    artifact: _GrypeArtifact


class _GrypeReport(BaseModel):
    matches: list[_GrypeMatch]

    def findings(self) -> Iterator[Vulnerability]:
        for match in self.matches:
            advisory, package = match.vulnerability, match.artifact
            level, fixed_in = _level(advisory.severity), tuple(advisory.fix.versions or ())
            yield Vulnerability(advisory.id, level, kind_of(package.purl), package.name, package.version, fixed_in)


class _TrivyIdentifier(BaseModel):
    PURL: str = ""


class _TrivyFinding(BaseModel):
    VulnerabilityID: str
    PkgName: str
    InstalledVersion: str
    FixedVersion: str = ""
    Severity: str = ""
    PkgIdentifier: _TrivyIdentifier = _TrivyIdentifier()


class _TrivyResult(BaseModel):
    Vulnerabilities: list[_TrivyFinding] = []


class _TrivyReport(BaseModel):
    SchemaVersion: int = Field(ge=2)
    Results: list[_TrivyResult] = []

    def findings(self) -> Iterator[Vulnerability]:
        for each in (each for result in self.Results for each in result.Vulnerabilities):
            level, kind = _level(each.Severity), kind_of(each.PkgIdentifier.PURL)
            fixed_in = tuple(each.FixedVersion.replace(",", " ").split())
            yield Vulnerability(each.VulnerabilityID, level, kind, each.PkgName, each.InstalledVersion, fixed_in)


def find_scanner(wanted: str) -> str:
    name = wanted.strip().lower()
    if wanted and name not in SCANNERS:
        raise ConfigError(f"--scanner is {quoted(wanted)}.", f"Give {listed(SCANNERS, 'or')}.")
    choices = [name] if name else SCANNERS
    for each in choices:
        if shutil.which(each):
            return each
    raise MachineError(f"There is no {listed(choices, 'or')} on PATH.", "Install one. conda-forge has both.")


def scan(scanner: str, sbom: bytes, settings_folder: Path) -> list[Vulnerability]:
    """Run the scanner and return its findings, the most severe first. It reads its settings from `settings_folder`."""
    with tempfile.TemporaryDirectory(prefix="torchkiln-") as folder:
        source, report = Path(folder, "sbom.cdx.json"), Path(folder, "report.json")
        source.write_bytes(sbom)
        if scanner == "grype":
            arguments = [f"sbom:{source}", f"--output=json={report}"]
        else:
            arguments = ["sbom", "--scanners=vuln", "--format=json", f"--output={report}", "--exit-code=0", str(source)]
        done = subprocess.run(
            [str(shutil.which(scanner)), *arguments],
            cwd=settings_folder,
            env={"GRYPE_CHECK_FOR_APP_UPDATE": "false", "TRIVY_SKIP_VERSION_CHECK": "true", **os.environ},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
        text = report.read_bytes() if report.exists() else b""
    failure = MachineError(f"{scanner} failed.", "Check that it can get its database.", output=done.stderr)
    if done.returncode not in ((0, 2) if scanner == "grype" else (0,)):  # grype exits with 2 at its own threshold
        raise failure
    try:
        found = (_GrypeReport if scanner == "grype" else _TrivyReport).model_validate_json(text).findings()
    except ValidationError:
        raise failure from None
    return sorted(set(found), key=lambda each: (-LEVELS.index(each.severity), each.package, each.id))


def _level(severity: str) -> str:
    return severity.lower() if severity.lower() in LEVELS else "unknown"
