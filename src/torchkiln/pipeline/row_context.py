"""Where one row's work happens: in which repositories, with which runner, and on which device."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from torchkiln.building.bases import inherited_env
from torchkiln.gate.identity import gate_id
from torchkiln.lock.for_tests import fetch_test_packages
from torchkiln.matrix.suite import with_test_pins
from torchkiln.oci.registry import Repository
from torchkiln.pipeline.checkout import Checkout
from torchkiln.pipeline.inventory import Image
from torchkiln.pipeline.results import Options
from torchkiln.pipeline.services import Services
from torchkiln.progress import Progress
from torchkiln.records.store import Records
from torchkiln.row import Claims, Row
from torchkiln.runners.base import Gpus, NoGpu, Runner
from torchkiln.runners.cards import choose
from torchkiln.runners.table import DEFAULT_RUNNER, RUNNERS


@dataclass(frozen=True)
class Repositories:
    records: Records
    staging: Repository | None


@dataclass
class RowContext:
    row: Row
    options: Options
    services: Services
    checkout: Checkout
    progress: Progress = field(default_factory=Progress)

    def __post_init__(self) -> None:
        row, claims = self.row, self.row.claims
        if claims.suite and row.dependencies.test_packages:  # the gate itself knows no index
            suite = replace(claims.suite, fetch_packages=lambda: fetch_test_packages(row))
            self.row = replace(row, claims=replace(claims, suite=suite))

    @property
    def runner_name(self) -> str:
        return self.row.runner if self.options.trains else DEFAULT_RUNNER

    @property
    def gates_from_registry(self) -> bool:
        return RUNNERS[self.runner_name].image_from == "registry"

    @property
    def gates_side_by_side(self) -> bool:
        return RUNNERS[self.runner_name].has_scheduler

    @property
    def uses_engine(self) -> bool:
        return not (self.gates_from_registry and self.options.no_build)

    @cached_property
    def runner(self) -> Runner:
        return self.services.runner(self.runner_name, self.row, self.progress)

    @cached_property
    def gate_id(self) -> str:
        return gate_id(with_test_pins(self.row).claims)  # this run may have written the lock

    @cached_property
    def repositories(self) -> Repositories:
        """Return the repositories that this goal reads or writes."""
        row, goal = self.row, self.options.goal
        uploads = goal in ("stage", "publish")
        staging_name = row.staging if uploads or self.gates_from_registry else None
        if self.uses_engine and staging_name:
            self.services.require_reachable([staging_name])
        if self.uses_engine and uploads:
            self.services.require_reachable([*row.repositories, *row.records])
        records = self.services.no_records()
        if goal == "publish" or (goal == "stage" and not row.embedded):
            records = self.services.records(row)
        return Repositories(records, self.services.repository(staging_name) if staging_name else None)

    def base_digests(self) -> dict[str, str] | None:
        """None where nothing is built, so that a base which has moved does not matter."""
        if self.options.no_build:
            return None
        return {name: base.digest for name, base in self.services.bases(self.row).items()}

    def choose_device(self, image: Image | None, claims: Claims) -> Gpus | NoGpu:
        """`image` is None before the build."""
        found = self.runner.find_gpus(claims, self.row.gpu)
        return choose(
            self.runner.check_requirements(found, partial(self._env_of, image)),
            require_gpu=self.options.require_gpu,
            allow_cpu=self.options.allow_cpu or self.row.allow_cpu,
            publishing_to_repository=self.options.goal == "publish" and not self.row.embedded,
        )

    def _env_of(self, image: Image | None) -> Mapping[str, str]:
        if image is None:
            return inherited_env(self.services.engine, self.row, self.services.bases(self.row))
        return image.config.env
