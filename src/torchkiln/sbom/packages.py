"""Reads the list of packages from an SBOM."""

from dataclasses import dataclass

from pydantic import BaseModel, ValidationError

LOCKED = "torchkiln:locked"  # the CycloneDX property that marks a package from the row's lock
SOURCE = "aquasecurity:trivy:SrcName"


@dataclass(frozen=True, order=True)
class Package:
    kind: str  # its purl's type: pypi, conda, deb or rpm, and generic for Python itself
    name: str
    version: str
    source: str = ""  # for a system package, the source package that it was built from
    is_locked: bool = False

    @property
    def is_system(self) -> bool:
        return self.kind in ("deb", "rpm")


class _Property(BaseModel):
    name: str
    value: str = ""


class _Component(BaseModel):
    name: str
    version: str = ""
    purl: str = ""
    properties: list[_Property] = []


class _Bom(BaseModel):
    bomFormat: str
    components: list[_Component] = []


def packages_in(sbom: bytes) -> list[Package] | None:
    """Return the packages that an SBOM lists, or None if it is damaged."""
    try:
        bom = _Bom.model_validate_json(sbom)
    except ValidationError:
        return None
    return sorted({_package(component) for component in bom.components if component.purl})


def kind_of(purl: str) -> str:
    return purl.removeprefix("pkg:").partition("/")[0]


def _package(component: _Component) -> Package:
    properties = {each.name: each.value for each in component.properties}
    source = properties.get(SOURCE, "")
    return Package(kind_of(component.purl), component.name, component.version, source, LOCKED in properties)
