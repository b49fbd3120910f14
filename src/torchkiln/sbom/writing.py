"""Writes a CycloneDX SBOM from the gate's package listing and the lock.

The CycloneDX library is slow to import, so import this module only when an SBOM is written.
"""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from importlib.metadata import PackageNotFoundError, version
from typing import NamedTuple
from uuid import NAMESPACE_URL, uuid5

from cyclonedx.model import HashAlgorithm, HashType, Property
from cyclonedx.model.bom import Bom
from cyclonedx.model.component import Component, ComponentType
from cyclonedx.output.json import JsonV1Dot6
from packageurl import PackageURL
from packaging.version import InvalidVersion, Version

from torchkiln.lock.file import Pin
from torchkiln.sbom.packages import LOCKED


class _Listed(NamedTuple):
    kind: str
    name: str
    version: str
    architecture: str = ""
    source: str = ""
    source_version: str = ""


def sbom_text(
    name: str, digest: str, listing: Iterable[str], pins: Sequence[Pin], python: str | None, at: datetime
) -> str:
    """Return an image's SBOM as JSON.

    `listing` has the format that gate/probe/listing.py writes. A package gets a pin's hashes only if it has the pinned
    version.
    """
    fields = (line.split("|") for line in sorted(set(listing)))
    items = [_Listed(*each) for each in fields if len(each) == len(_Listed._fields) and each[1]]
    system = next((item for item in items if item.kind == "os"), None)
    by_name = {pin.name: pin for pin in pins}

    components = [_python_package(item, by_name) for item in items if item.kind == "pypi"]
    components += [_library(PackageURL("conda", None, *item[1:3])) for item in items if item.kind == "conda"]
    components += [_system_package(item, system) for item in items if item.kind in ("deb", "rpm")]
    if python:
        components.append(_library(PackageURL("generic", None, "python", python)))
    if system:
        components.append(_operating_system(system))

    # The serial number is derived from the image, so that repeating an interrupted run writes the same SBOM.
    bom = Bom(components=components, serial_number=uuid5(NAMESPACE_URL, f"{name}@{digest}"))
    bom.metadata.timestamp = at
    purl = PackageURL("oci", None, name.rpartition("/")[2], digest, {"repository_url": name})
    image = Component(type=ComponentType.CONTAINER, name=name, version=digest, purl=purl, bom_ref=digest)
    bom.metadata.component = image
    bom.metadata.tools.components.add(Component(type=ComponentType.APPLICATION, name="torchkiln", version=_release()))
    bom.register_dependency(image, components)
    return JsonV1Dot6(bom).output_as_string(indent=1)


def _library(purl: PackageURL, properties: Mapping[str, str] | None = None, hashes: Iterable[str] = ()) -> Component:
    return Component(
        type=ComponentType.LIBRARY,
        name=purl.name,
        version=purl.version,
        purl=purl,
        bom_ref=purl.to_string(),
        hashes=[HashType(alg=HashAlgorithm.SHA_256, content=each) for each in hashes],
        properties=_properties(properties or {}),
    )


def _python_package(item: _Listed, pins: Mapping[str, Pin]) -> Component:
    purl, pin = PackageURL("pypi", None, item.name, item.version), pins.get(item.name)
    if pin and _is_pinned_version(pin, item.version):
        return _library(purl, {LOCKED: "true"}, pin.hashes)
    return _library(purl)


def _is_pinned_version(pin: Pin, installed: str) -> bool:
    if "://" in pin.version:
        return True
    try:  # PyPI's torch 2.0.0 may call itself 2.0.0+cu117
        return Version(pin.version) in (Version(installed), Version(Version(installed).public))
    except InvalidVersion:
        return False


def _system_package(item: _Listed, system: _Listed | None) -> Component:
    """Return the component for a deb or rpm package, with its source package, which advisories refer to.

    grype reads the source package from the purl, and trivy from its own properties.
    """
    qualifiers = {"arch": item.architecture, "distro": f"{system.name}-{system.version}" if system else ""}
    number, source, source_version = item.version, item.source, item.source_version
    if item.kind == "rpm":  # "1:3.0.7-27.el9", from "openssl-3.0.7-27.el9.src.rpm"
        epoch, _, number = item.version.rpartition(":")
        qualifiers |= {"epoch": "" if epoch == "0" else epoch, "upstream": source if "-" in source else ""}
        source, source_version = qualifiers["upstream"].rsplit("-", 2)[0], number
    elif source:
        qualifiers["upstream"] = f"{source}@{source_version}"
    purl = PackageURL(item.kind, system.name if system else None, item.name, number, qualifiers)
    for_trivy = {"SrcName": source, "SrcVersion": source_version, "SrcEpoch": qualifiers.get("epoch", "")}
    return _library(purl, {f"aquasecurity:trivy:{name}": value for name, value in for_trivy.items()})


def _operating_system(system: _Listed) -> Component:
    for_grype = {"syft:distro:id": system.name, "syft:distro:versionID": system.version}
    return Component(
        type=ComponentType.OPERATING_SYSTEM,
        name=system.name,
        version=system.version or None,
        bom_ref="operating-system",
        properties=_properties(for_grype),
    )


def _properties(values: Mapping[str, str]) -> list[Property]:
    return [Property(name=name, value=value) for name, value in values.items() if value]


def _release() -> str | None:
    try:
        return version("torchkiln")
    except PackageNotFoundError:
        return None
