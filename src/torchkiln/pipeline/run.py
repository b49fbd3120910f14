"""Takes each row through lock, plan and execution, and keeps one row's failure from the others."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace

from filelock import Timeout

from torchkiln.build.build import remove_dead_folders
from torchkiln.build.command import local_name
from torchkiln.build.image_locks import turn
from torchkiln.build.spec import BuildSpec, build_spec
from torchkiln.engine.leftovers import remove_leftovers
from torchkiln.errors import KilnError, as_kiln_error, file_errors
from torchkiln.lock.audit import audited_lock
from torchkiln.lock.file import current_lock, missing_lock
from torchkiln.lock.resolve import write_lock
from torchkiln.pipeline.checkout import checkouts_of
from torchkiln.pipeline.companions import sign_published
from torchkiln.pipeline.decide import STALE_LOCK
from torchkiln.pipeline.execute import Execution
from torchkiln.pipeline.holds import Hold, find_hold, held_state
from torchkiln.pipeline.planning import plan_row
from torchkiln.pipeline.recording import find_image, last_pass
from torchkiln.pipeline.results import Options, Reporter, Result, check_options
from torchkiln.pipeline.row_context import RowContext
from torchkiln.pipeline.services import Services
from torchkiln.pipeline.tags import Tag, read_tags
from torchkiln.row import Row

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
                self._tags = read_tags(context.repositories.published, context.row.tag_names)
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
            if hold := find_hold(context.repositories.published, context.row.id, spec.recipe):
                result.digest, result.reason = held_state(context.row, hold, context.repositories.published)
                result.action, result.hold = "nothing", hold
                if context.options.goal == "publish" and not context.options.dry_run:
                    self._sign_held(hold)
                return
            plan = plan_row(context, spec, bases, changes)
            result.action, result.reason, result.passed = plan.action, plan.reason, plan.passed
            result.awaits = dict(plan.awaits)
            if not context.options.dry_run:
                self._execution = Execution(context, spec, plan, self._tags, result)
                self._execution.start()

    def finish(self, later: Sequence[Row]) -> None:
        with ExitStack() as ending, self._held, self._recording():
            ending.callback(self._reporter.end, self.result, self.context.progress)  # even if the run is cut short
            if self._execution and not self.result.error:
                self._execution.finish(later)

    def _sign_held(self, hold: Hold) -> None:
        """`sign` may be newer than the rollback. Only an image that has passed is vouched for."""
        row, digest = self.context.row, self.result.digest
        if not (row.sign and digest) or digest in hold.withdrawn:
            return
        for repository in self.context.repositories.published:
            image = find_image([repository], digest)
            if image and image.manifest.blobs and last_pass(image):
                tags = [tag for tag in self._tags if tag.repository is repository]
                sign_published(row, [repository], image.manifest, tags, self.context.progress)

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
