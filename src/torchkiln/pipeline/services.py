"""The engine, registries and runners of one run, each reached only once a row needs it."""

from collections.abc import Hashable
from contextlib import suppress
from functools import cached_property
from typing import Any

from torchkiln.building.bases import Base, base_names, find_base
from torchkiln.building.store import Store
from torchkiln.engine.client import Engine, connect
from torchkiln.engine.embedded import has_embedded_images, start_embedded
from torchkiln.errors import KilnError, MachineError
from torchkiln.oci.connection import Connection, is_loopback, split_repository
from torchkiln.oci.registry import Repository
from torchkiln.progress import Progress
from torchkiln.records.catalog import Catalog
from torchkiln.records.store import Records
from torchkiln.row import Row
from torchkiln.runners.base import Runner, Setup
from torchkiln.runners.table import runner_class

SANDBOX_LABEL = "io.torchkiln.sandbox=true"


class Services:
    def __init__(self, *, writing: bool) -> None:
        self.writing = writing
        self._bases: dict[str, Base | KilnError] = {}
        self._repositories: dict[str, Repository] = {}
        self._records: dict[tuple[tuple[str, ...], ...], Records] = {}
        self.catalog = Catalog()
        self._is_closed = False
        self._runners: list[Runner] = []
        self._shared_by_runners: dict[Hashable, Any] = {}

    @cached_property
    def engine(self) -> Engine:
        return connect()

    @cached_property
    def store(self) -> Store:
        return Store(self.engine)

    def bases(self, row: Row) -> dict[str, Base]:
        return {name: self.base(name) for name in base_names(row)}

    def base(self, name: str) -> Base:
        if name not in self._bases:
            engine = self.engine
            try:
                self._bases[name] = find_base(engine, name)
            except KilnError as error:
                self._bases[name] = error
        base = self._bases[name]
        if isinstance(base, KilnError):
            raise base
        return base

    def records(self, row: Row) -> Records:
        """Return the row's repositories. There are none if a run that only reads finds no embedded registry."""
        if row.embedded and row.repositories[0] not in self._repositories:
            if not (self.writing or has_embedded_images(self.engine)):
                return self.no_records()
            start_embedded(self.engine)
        names = row.repositories, row.records
        if names not in self._records:
            published, homes = ([self.repository(name) for name in each] for each in names)
            self._records[names] = Records(published, homes, self.catalog)
        return self._records[names]

    def no_records(self) -> Records:
        return Records([], [], self.catalog)

    def repository(self, name: str) -> Repository:
        if name not in self._repositories:
            connection = Connection(name, self._is_insecure)
            self._repositories[name] = Repository(connection)
        return self._repositories[name]

    def runner(self, name: str, row: Row, progress: Progress) -> Runner:
        runner = runner_class(name).open(
            Setup(row, progress, lambda: self.engine, self.repository, self._shared_by_runners)
        )
        self._runners.append(runner)
        if self._is_closed:  # by Ctrl-C, while another thread was opening it
            runner.close()
        return runner

    def require_reachable(self, names: list[str]) -> None:
        remote = [name for name in names if not is_loopback(split_repository(name)[0])]
        if remote and SANDBOX_LABEL in (self.engine.info.get("Labels") or []):
            raise MachineError(
                f"The sandbox engine reaches only loopback registries, and not {remote[0]}.",
                "Its base images are stand-ins, for trying things. Publish from a real Docker engine.",
            )

    def close(self) -> None:
        self._is_closed = True
        for runner in self._runners:
            runner.close()

    def _is_insecure(self, host: str) -> bool:
        with suppress(MachineError):
            return self.engine.calls_insecure(host)
        return False
