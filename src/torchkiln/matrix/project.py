"""What the rows of one versions.toml share."""

from collections.abc import Collection, Mapping
from pathlib import Path

from torchkiln.dockerfile.parser import Sources, read_dockerfile, sources
from torchkiln.dockerfile.secrets import secret_files
from torchkiln.errors import ConfigError
from torchkiln.files import find
from torchkiln.matrix.dependencies.declared import Declared, Selection
from torchkiln.matrix.dependencies.files import read_file
from torchkiln.matrix.exclusions import Exclusions
from torchkiln.matrix.schema import Table
from torchkiln.matrix.stamps import Stamps
from torchkiln.matrix.suite import read_test_files
from torchkiln.oci import references
from torchkiln.row import SuiteFile
from torchkiln.target import ARCHITECTURES

MAX_DOCKERFILE_CHARACTERS = 20_000_000  # a Dockerfile counts once for each set of build arguments


class Project:
    """Reads and caches the files that the rows of one versions.toml refer to."""

    def __init__(self, file: Path, secrets: tuple[str, ...], platforms: Collection[str]) -> None:
        self.root = root = file.parent.resolve()
        self.secrets = secrets
        self.architectures = [ARCHITECTURES[platform] for platform in platforms]  # those that any table uses
        self.not_for_builds = (root / file.name, root / "locks", *secret_files(root, secrets))
        self.stamps = Stamps(root)
        self.embedded_repository = references.embedded_repository()
        self._paths: dict[tuple[str, bool], Path] = {}
        self._dockerfiles: dict[Path, str] = {}
        self._declared: dict[tuple[str, Selection, bool], Declared] = {}
        self._test_files: dict[tuple[str, ...], tuple[SuiteFile, ...]] = {}
        self._sources: dict[tuple[Path, tuple[tuple[str, str], ...]], Sources] = {}
        self._dockerfile_characters = 0
        self._exclusions: dict[int, Exclusions] = {}

    def find(self, name: str, *, folder: bool = False) -> Path:
        if (name, folder) not in self._paths:
            self._paths[name, folder] = find(self.root, name, folder=folder)
        return self._paths[name, folder]

    def dockerfile(self, path: Path) -> str:
        if path not in self._dockerfiles:
            self._dockerfiles[path] = read_dockerfile(path)
        return self._dockerfiles[path]

    def declared(self, name: str, selection: Selection, *, as_constraints: bool = False) -> Declared:
        key = name, selection, as_constraints
        if key not in self._declared:
            self._declared[key] = read_file(self.root, name, selection, as_constraints=as_constraints)
        return self._declared[key]

    def test_files(self, names: tuple[str, ...]) -> tuple[SuiteFile, ...]:
        if names not in self._test_files:
            self._test_files[names] = ()  # if reading fails, later rows do not repeat the error
            self._test_files[names] = read_test_files(self.root, names, secret_files(self.root, self.secrets))
        return self._test_files[names]

    def sources(self, path: Path, build_args: Mapping[str, str]) -> Sources:
        key = path, tuple(build_args.items())
        if key not in self._sources:
            self._dockerfile_characters += len(self.dockerfile(path))
            if self._dockerfile_characters > MAX_DOCKERFILE_CHARACTERS:
                raise ConfigError(
                    f"the rows with different build_args come to more than {MAX_DOCKERFILE_CHARACTERS:,} characters.",
                    "Shorten the Dockerfile, or split versions.toml.",
                )
            self._sources[key] = sources(self.dockerfile(path), build_args)
        return self._sources[key]

    def exclusions(self, table: Table) -> Exclusions:
        """Return the index of a table's `exclude`. It is cached by identity, as tables share the unhashable default."""
        if id(table.exclude) not in self._exclusions:
            self._exclusions[id(table.exclude)] = Exclusions(table.exclude)
        return self._exclusions[id(table.exclude)]
