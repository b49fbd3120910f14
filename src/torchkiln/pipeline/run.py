"""Takes each row through lock, plan and execution, and keeps one row's failure from the others."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial

from torchkiln.building.builder import remove_dead_folders
from torchkiln.building.spec import BuildSpec, build_spec
from torchkiln.engine.leftovers import remove_leftovers
from torchkiln.errors import ImageError, KilnError, MachineError, as_kiln_error, file_errors
from torchkiln.gate.identity import gate_id
from torchkiln.lock.file import current_lock, missing_lock
from torchkiln.lock.resolve import audited_lock, write_lock
from torchkiln.matrix.chains import with_ancestors
from torchkiln.matrix.suite import with_test_pins
from torchkiln.oci.store import ContentStore, locked
from torchkiln.pipeline import execute
from torchkiln.pipeline.checkout import Checkout, checkouts_of
from torchkiln.pipeline.decide import STALE_LOCK, Observation, Plan, cpu_tested_image, decide
from torchkiln.pipeline.newer import LATE, has_no_tag_to_write
from torchkiln.pipeline.observe import observe
from torchkiln.pipeline.parents import Ancestor, Lineage, parents_of, without_release_tags
from torchkiln.pipeline.results import Options, Reporter, Result, check_options
from torchkiln.pipeline.services import Services
from torchkiln.pipeline.tags import Tag, read_tags
from torchkiln.pipeline.uploading import open_copier
from torchkiln.pipeline.work import Work
from torchkiln.progress import Progress
from torchkiln.records.migration import copy_old_records
from torchkiln.row import Row
from torchkiln.runners.base import NoGpu

PARALLEL_GATES = 16

# The rest of a row's work, after its build. It may run in a thread.
Finish = Callable[[], None]


def run(
    rows: Sequence[Row], options: Options, reporter: Reporter | None = None, *, later: Sequence[Row] = ()
) -> list[Result]:
    """Take each row to the goal, after the rows that it is built on. A row that fails stops only those built on it.

    `later` are rows that another run will build, whose cache `prune` keeps.
    """
    named = {row.id for row in rows}
    rows = [replace(row, runner=options.runner or row.runner) for row in with_ancestors(rows)]
    check_options(rows, options)
    results, reporter = [Result(row) for row in rows], reporter or Reporter()
    with closing(Services(writing=not options.dry_run)) as services, file_errors():
        checkouts = checkouts_of(rows)
        if any(map(options.uses_engine, rows)):
            engine = services.engine  # a dry run, too, stops here if there is none
            for row in [] if options.no_build else rows:
                engine.require_building(row.builder)
            if not options.dry_run:
                remove_leftovers(engine)
                remove_dead_folders()
        # Tags are read now, because a row may wait for hours while another run publishes a later commit.
        waiting = [(result, _tags_at_start(result.row, options, services)) for result in results]
        # Rows whose base is gone come first, so that nobody waits through a build to hear of it.
        waiting.sort(key=lambda each: _has_its_bases(each[0].row, options, services))
        by_id = {result.row.id: result for result in results}
        gates: dict[str, Future[None]] = {}
        with ThreadPoolExecutor(PARALLEL_GATES) as pool, closing(services):  # closing first ends the threads' gates
            while waiting:
                result, tags = waiting.pop(0)
                row, to_come = result.row, [*(other.row for other, _ in waiting), *later]
                wait([gates[parent.id] for parent in row.parents.values() if parent.id in gates])
                own = options if row.id in named else replace(options, force=False)
                progress = reporter.begin(row, side_by_side=options.gates_in_parallel(row))
                with ExitStack() as resources:
                    finish = None
                    with _recording(result):
                        finish = _start_row(
                            result, by_id, to_come, tags, own, services, checkouts[row.root], progress, resources
                        )
                    rest = partial(_finish_row, result, finish, resources.pop_all(), reporter, progress)
                if options.gates_in_parallel(row):
                    gates[row.id] = pool.submit(rest)
                else:
                    rest()
            for gate in gates.values():
                gate.result()
    return _with_indexes(results)


def _tags_at_start(row: Row, options: Options, services: Services) -> list[Tag] | KilnError:
    """Return the row's tags as they are now, or the error to raise when the row's turn comes."""
    if options.goal != "publish" or options.dry_run:
        return []
    try:
        with file_errors():
            records, _ = services.repositories(row, options)
            return read_tags(records.published, row.tag_names, row.release_tags)
    except KilnError as error:
        return error


def _base_digests(row: Row, options: Options, services: Services) -> dict[str, str] | None:
    """Return None if nothing may be built, so that a base which has moved does not matter."""
    return None if options.no_build else {name: base.digest for name, base in services.bases(row).items()}


def _has_its_bases(row: Row, options: Options, services: Services) -> bool:
    try:
        _base_digests(row, options, services)
    except KilnError:
        return False
    return True


def _start_row(
    result: Result,
    results: Mapping[str, Result],
    later: Sequence[Row],
    tags: list[Tag] | KilnError,
    options: Options,
    services: Services,
    checkout: Checkout,
    progress: Progress,
    resources: ExitStack,
) -> Finish | None:
    """Lock, plan and build one row. What goes into `resources` is released when the row has finished."""
    row = result.row
    for note in (*row.unused_defaults, *(row.tags_left_out if options.goal == "publish" else ())):
        progress.note(note)
    ancestors = [results[each.id] for each in with_ancestors(row.parents.values())]
    if any(each.reason == LATE for each in ancestors):  # which was left only because this row is late too
        _leave(result)
        return None
    bases = _base_digests(row, options, services)
    parents = parents_of(row, results)
    if parents is None:
        result.action, result.reason = "build", "a row that it is built on would be built"
        return None
    lineage = Lineage([Ancestor(each.row, each.candidate, bool(each.hold)) for each in ancestors], services.records)
    if row.release_tags and lineage.is_held:
        progress.note("Its release tags are left out, as a row that it is built on is held.")
        result.row = row = without_release_tags(row)
    spec = _locked_spec(row, options, checkout, progress)
    if spec is None:
        result.action, result.reason = "build", STALE_LOCK
        return None
    spec = replace(spec, parent_ids={name: parent.ids for name, parent in parents.items()})
    parent_images = {name: parent.base for name, parent in parents.items()}
    changes = checkout.changes()  # of the files that were just hashed
    if not options.dry_run:
        waiting = partial(progress.note, "Waiting for another run that is at work on this image.")
        resources.enter_context(locked(spec.local_name, waiting))
    if isinstance(tags, KilnError):
        raise tags
    if options.uses_engine(row) and not options.dry_run:
        services.local.remove_temporary_names(spec)
    records, staging = services.repositories(row, options)
    if options.goal == "publish" and not options.dry_run:
        copy_old_records(records, progress)
    if copier := open_copier(row, parent_images, services, records, staging):
        resources.callback(copier.close)
    gate = gate_id(with_test_pins(row).claims)  # this run may have written the lock
    store = ContentStore(spec.local_name)
    work = Work(spec, options, gate, services, records, staging, store, copier, progress, lineage, parent_images)

    seen = _observe_row(work, bases, checkout.sha_tags(row) if changes else ())
    plan = decide(seen, options, cpu_suffices=_cpu_suffices(work, seen))
    result.is_late = seen.is_late and not plan.tags
    if result.is_late and not _is_needed_as_base(row, results, services):
        _leave(result)
        return None
    _check_plan(work, seen, plan, checkout, changes)
    result.action, result.reason, result.awaits = plan.action, plan.reason, dict(plan.awaits)
    result.candidate, result.local_name = plan.image, spec.local_name
    result.kept = plan.kept if options.goal == "publish" else ()
    if plan.hold:
        result.hold, result.digest = plan.hold, plan.image.digest if plan.image else plan.hold.to
    else:
        result.passed = plan.passed
    if options.dry_run:
        return None
    image = execute.start(work, plan, later, result)
    return partial(execute.finish, work, seen, plan, image, tags, later, result)


def _leave(result: Result) -> None:
    """Record that a late run does nothing for the row."""
    result.action, result.reason, result.is_late, result.kept = "nothing", LATE, True, result.row.tags


def _is_needed_as_base(row: Row, results: Mapping[str, Result], services: Services) -> bool:
    """Return whether a row of this run that is built on this one has a tag to write."""
    rows = (result.row for result in results.values())
    descendants = (each for each in rows if row.id in {one.id for one in with_ancestors(each.parents.values())})
    return not all(has_no_tag_to_write(each, services.records(each)) for each in descendants)


def _finish_row(
    result: Result,
    finish: Finish | None,
    resources: ExitStack,
    reporter: Reporter,
    progress: Progress,
) -> None:
    try:
        with resources, _recording(result):
            if finish:
                finish()
    finally:  # the row is reported even if the run is cut short
        reporter.end(result, progress)


@contextmanager
def _recording(result: Result) -> Iterator[None]:
    """Add the block's time and any error to the result. Only a bug or an interrupt is raised again."""
    started = time.monotonic()
    try:
        with file_errors():
            yield
    except KilnError as error:
        result.error = error
    except (Exception, KeyboardInterrupt) as error:
        result.error = as_kiln_error(error)
        raise
    finally:
        result.seconds += time.monotonic() - started


def _locked_spec(row: Row, options: Options, checkout: Checkout, progress: Progress) -> BuildSpec | None:
    """Return the row's spec, after writing its lock if that is needed. A dry run that would write one gets None."""
    lock, fault = (current_lock(row), "") if options.no_build else audited_lock(row)
    if lock or not row.has_lock:
        return build_spec(row, lock)
    if options.locked or options.no_build:
        raise missing_lock(row, fault)
    if options.dry_run:
        return None
    with progress.step("lock") as step:
        lock = write_lock(row)
        step.summary = f"{len(lock.pins)} packages in locks/{row.id}.txt"
    if fault:
        progress.note(f"The lock was out of date. {fault}")
    for note in row.dependencies.left_out:
        progress.note(f"Left out: {note}")
    checkout.written.append(f"locks/{row.id}.txt")
    return build_spec(row, lock)


def _observe_row(work: Work, bases: Mapping[str, str] | None, fixed_tags: Sequence[str]) -> Observation:
    options = work.options
    return observe(
        work.spec,
        options,
        gate=work.gate,
        bases=bases,
        records=work.records,
        staging=work.staging,
        local=work.services.local if options.uses_engine(work.row) else None,
        lineage=work.lineage,
        fixed_tags=fixed_tags,
        progress=work.progress,
    )


def _check_plan(work: Work, seen: Observation, plan: Plan, checkout: Checkout, changes: str) -> None:
    """Refuse a forbidden build, and say which tags stay. `changes` says how the checkout differs from its commit."""
    options = work.options
    if plan.action == "build" and options.no_build:
        advice = "Run `stage` or `build` from this commit first, or leave out --no-build."
        raise ImageError(f"No image has been built or staged for this row: {plan.reason}.", advice)
    kept = [tag for tag in plan.kept if tag not in seen.release_tags]
    if options.goal == "publish" and (released := [tag for tag in plan.kept if tag not in kept]):
        say = work.progress.note if plan.action == "nothing" else work.progress.warn
        say(f"Left on its earlier image, as a release tag never moves: {', '.join(released)}.")
    if changes and (kept or plan.action != "nothing"):
        staying = f" Left as it was: {', '.join(kept)}." if kept else ""
        work.progress.warn(f"The checkout differs from commit {checkout.commit[:7]}: {changes}.{staying}")


def _cpu_suffices(work: Work, seen: Observation) -> bool:
    """Return whether an image has passed only on a CPU, and this run would train it on a CPU too."""
    image = cpu_tested_image(seen, work.options)
    if image is None:
        return False
    if not work.options.trains:
        return True
    try:
        return isinstance(execute.choose_device(work, image, work.row.claims), NoGpu)
    except MachineError:  # it is raised again before any work starts
        return False


def _with_indexes(results: list[Result]) -> list[Result]:
    """Give its tags to each row that awaited a sibling, if that sibling came later in this run and moved them."""
    changes = {name: difference for result in results for name, difference in result.changes.items()}
    indexes = {result.row.id: result.index for result in results if result.index and not result.error}

    def completed(result: Result) -> Result:
        if not result.awaits or result.error or not result.awaits.keys() <= indexes.keys():
            return result
        own = {name: changes[name] for name in changes.keys() & {result.row.id}}
        index = indexes[next(iter(result.awaits))]
        return replace(result, index=index, awaits={}, image=result.row.tags[0], changes=own)

    return list(map(completed, results))
