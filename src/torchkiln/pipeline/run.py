"""Takes each row through lock, plan and execution, and keeps one row's failure from the others."""

import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace

from filelock import Timeout

from torchkiln.building.build import remove_dead_folders
from torchkiln.building.command import local_name
from torchkiln.building.image_locks import turn
from torchkiln.building.spec import BuildSpec, build_spec
from torchkiln.engine.leftovers import remove_leftovers
from torchkiln.errors import ImageError, KilnError, MachineError, as_kiln_error, file_errors
from torchkiln.lock.audit import audited_lock
from torchkiln.lock.file import current_lock, missing_lock
from torchkiln.lock.resolve import write_lock
from torchkiln.pipeline.checkout import checkouts_of
from torchkiln.pipeline.decide import STALE_LOCK, Observation, Plan, cpu_tested_image, decide
from torchkiln.pipeline.execute import Execution
from torchkiln.pipeline.observe import observe
from torchkiln.pipeline.results import Options, Reporter, Result, check_options
from torchkiln.pipeline.row_context import RowContext
from torchkiln.pipeline.services import Services
from torchkiln.pipeline.tags import Tag, read_tags
from torchkiln.records.migration import copy_old_records
from torchkiln.row import Row
from torchkiln.runners.base import NoGpu

SIDE_BY_SIDE = 16


def run(
    rows: Sequence[Row], options: Options, reporter: Reporter | None = None, *, later: Sequence[Row] = ()
) -> list[Result]:
    """Takes each row to the goal. A row that fails does not stop the others.

    `later` are rows that another run will build, whose cache `prune` keeps.
    """
    rows = [replace(row, runner=options.runner or row.runner) for row in rows]
    check_options(rows, options)
    with closing(Services(writing=not options.dry_run)) as services, file_errors():
        checkouts = checkouts_of(rows)
        contexts = [RowContext(row, options, services, checkouts[row.root]) for row in rows]
        if any(context.uses_engine for context in contexts):
            engine = services.engine  # a dry run, too, stops here if there is none
            if not options.dry_run:
                remove_leftovers(engine)
                remove_dead_folders()
        runs = [_RowRun(context, reporter or Reporter()) for context in contexts]
        for each in runs:  # now, as a row may wait for hours, while another run publishes a later commit
            each.look_at_tags()
        # Rows whose base is gone come first, so that nobody waits through a build to hear of it.
        waiting = sorted(runs, key=lambda each: each.has_its_bases())
        gates: list[Future[None]] = []
        with ThreadPoolExecutor(SIDE_BY_SIDE) as pool, closing(services):  # closing first ends the threads' gates
            while waiting:
                each = waiting.pop(0)
                to_come = [*(other.context.row for other in waiting), *later]
                each.start()
                if each.context.gates_side_by_side:
                    gates.append(pool.submit(each.finish, to_come))
                else:
                    each.finish(to_come)
            for gate in gates:
                gate.result()
    return _with_indexes([each.result for each in runs])


def _with_indexes(results: list[Result]) -> list[Result]:
    """A row that awaited a sibling has its tags after all, if that came later in this run and moved them."""
    changes = {name: difference for result in results for name, difference in result.changes.items()}
    indexes = {result.row.id: result.index for result in results if result.index and not result.error}
    for result in results:
        if result.awaits and not result.error and result.awaits.keys() <= indexes.keys():
            result.index, result.awaits = indexes[next(iter(result.awaits))], {}
            result.image = result.row.tags[0]
            result.changes = {name: changes[name] for name in changes.keys() & {result.row.id}}
    return results


class _RowRun:
    """`start` runs for one row at a time. `finish` may run in a thread."""

    def __init__(self, context: RowContext, reporter: Reporter) -> None:
        self.context = context
        self.result = Result(context.row)
        self._reporter = reporter
        self._tags: list[Tag] = []
        self._registry_error: KilnError | None = None
        self._execution: Execution | None = None
        self._held = ExitStack()

    def look_at_tags(self) -> None:
        context = self.context
        if context.options.goal != "publish" or context.options.dry_run:
            return
        try:
            with file_errors():
                self._tags = read_tags(context.repositories.records.published, context.row.tag_names)
        except KilnError as error:
            self._registry_error = error  # for when the row's turn comes

    def has_its_bases(self) -> bool:
        try:
            self.context.base_digests()
        except KilnError:
            return False
        return True

    def start(self) -> None:
        context, result = self.context, self.result
        context.progress = self._reporter.begin(context.row, side_by_side=context.gates_side_by_side)
        with self._recording():
            bases = context.base_digests()
            spec = _locked_spec(context)
            if spec is None:
                result.action, result.reason = "build", STALE_LOCK
                return
            changes = context.checkout.changes()  # of the files that were just hashed
            if not context.options.dry_run:
                self._take_over(spec)
            if context.options.goal == "publish" and not context.options.dry_run:
                copy_old_records(context.repositories.records, context.progress)
            seen, plan = _plan_row(context, spec, bases, changes)
            result.action, result.reason, result.awaits = plan.action, plan.reason, dict(plan.awaits)
            if plan.hold:
                result.hold, result.digest = plan.hold, plan.image.digest if plan.image else plan.hold.to
            else:
                result.passed = plan.passed
            if not context.options.dry_run:
                self._execution = Execution(context, spec, seen, plan, self._tags, result)
                self._execution.start()

    def finish(self, later: Sequence[Row]) -> None:
        with ExitStack() as ending, self._held, self._recording():
            ending.callback(self._reporter.end, self.result, self.context.progress)  # even if the run is cut short
            if self._execution and not self.result.error:
                self._execution.finish(later)

    def _take_over(self, spec: BuildSpec) -> None:
        """Waits until no other run is at work on this image, and clears what an earlier one left."""
        lock = turn(local_name(spec))
        try:
            self._held.enter_context(lock.acquire(timeout=0))
        except Timeout:
            self.context.progress.note("Waiting for another run that is at work on this image.")
        # With no time limit, filelock would take another row's gate, in a thread of this run, for a deadlock.
        while not lock.is_locked:
            with suppress(Timeout):
                self._held.enter_context(lock.acquire(timeout=60))
        if self._registry_error:
            raise self._registry_error
        if self.context.uses_engine:
            self.context.services.store.drop_working_tags(spec)

    @contextmanager
    def _recording(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            with file_errors():
                yield
        except KilnError as error:
            self.result.error = error
        except (Exception, KeyboardInterrupt) as error:
            self.result.error = as_kiln_error(error)
            raise
        finally:
            self.result.seconds += time.monotonic() - started


def _locked_spec(context: RowContext) -> BuildSpec | None:
    """Writes the row's lock if it has to. None where a dry run would have had to."""
    row, options = context.row, context.options
    lock, fault = (current_lock(row), "") if options.no_build else audited_lock(row)
    if lock or not row.has_lock:
        return build_spec(row, lock)
    if options.locked or options.no_build:
        raise missing_lock(row, fault)
    if options.dry_run:
        return None
    with context.progress.step("lock") as step:
        lock = write_lock(row)
        step.summary = f"{len(lock.pins)} packages in locks/{row.id}.txt"
    if fault:
        context.progress.note(f"The lock was out of date. {fault}")
    for note in row.dependencies.left_out:
        context.progress.note(f"Left out: {note}")
    context.checkout.written.append(f"locks/{row.id}.txt")
    return build_spec(row, lock)


def _plan_row(
    context: RowContext, spec: BuildSpec, bases: Mapping[str, str] | None, changes: str
) -> tuple[Observation, Plan]:
    """Observe the row and decide. `changes` says how the checkout differs from its commit, if it does."""
    options, checkout = context.options, context.checkout
    seen = observe(
        spec,
        options,
        gate=context.gate_id,
        bases=bases,
        records=context.repositories.records,
        staging=context.repositories.staging,
        store=context.services.store if context.uses_engine else None,
        fixed_tags=checkout.sha_tags(context.row) if changes else (),
        progress=context.progress,
    )
    plan = decide(seen, options, cpu_suffices=_cpu_suffices(context, seen))
    if plan.action == "build" and options.no_build:
        advice = "Run `stage` or `build` from this commit first, or leave out --no-build."
        raise ImageError(f"No image has been built or staged for this row: {plan.reason}.", advice)
    if changes and (plan.kept or plan.action != "nothing"):
        staying = f" Left as it was: {', '.join(plan.kept)}." if plan.kept else ""
        context.progress.warn(f"The checkout is not commit {checkout.commit[:7]}: {changes}.{staying}")
    return seen, plan


def _cpu_suffices(context: RowContext, seen: Observation) -> bool:
    """Return whether an image has passed only on a CPU, and this run would train it on a CPU too."""
    image = cpu_tested_image(seen, context.options)
    if image is None:
        return False
    if not context.options.trains:
        return True
    try:
        return isinstance(context.choose_device(image, context.row.claims), NoGpu)
    except MachineError:  # it is raised again before any work starts
        return False
