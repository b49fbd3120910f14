"""Carries out a row's plan: build, gate, upload, publish."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from torchkiln.building.build import build_image
from torchkiln.building.command import local_name
from torchkiln.building.labels import STAND_IN, hold_key
from torchkiln.building.sizes import breakdown
from torchkiln.building.spec import BuildSpec, build_spec
from torchkiln.engine.images import read_config, step_sizes
from torchkiln.engine.transfer import pull
from torchkiln.errors import ImageError, KilnError, MachineError, RegistryError
from torchkiln.gate.gate import run_gate
from torchkiln.lock.file import current_lock
from torchkiln.oci.connection import is_loopback
from torchkiln.oci.image import ImageConfig
from torchkiln.oci.pulling import Remote, remote_of
from torchkiln.oci.registry import Repository
from torchkiln.pipeline.decide import Observation, Plan
from torchkiln.pipeline.inventory import Image, is_same_build
from torchkiln.pipeline.observe import holds_on, observe_siblings
from torchkiln.pipeline.publish import Publication, end_with_users_tag, publish, store_image, store_receipt_and_sbom
from torchkiln.pipeline.recording import RowImage
from torchkiln.pipeline.results import Result
from torchkiln.pipeline.row_context import RowContext
from torchkiln.pipeline.siblings import Index, awaiting_text, match_siblings
from torchkiln.pipeline.source_wheels import share_wheels, source_wheels
from torchkiln.pipeline.tags import Tag, TagMove
from torchkiln.pipeline.uploads import Uploads, push
from torchkiln.progress import Step
from torchkiln.records.holds import find_holds, release_advice
from torchkiln.records.kinds import WORKING, short
from torchkiln.records.receipts import save_local_receipt, store_receipt
from torchkiln.records.sboms import save_listing
from torchkiln.records.signatures import check_signing, sign
from torchkiln.records.staging import mark_staged
from torchkiln.records.tag_history import RowTags
from torchkiln.row import Claims, Row
from torchkiln.runners.base import Gpus, NoGpu, Runner
from torchkiln.runners.table import DEFAULT_RUNNER
from torchkiln.wording import NOT_ON_GPU, size_text


class Execution:
    """`start` gets an image to where its runner can take it. `finish` gates and publishes it.

    Both fill in `result` as they go, so that a failure still tells how far the row came.
    """

    image: Image

    def __init__(
        self, context: RowContext, spec: BuildSpec, seen: Observation, plan: Plan, tags: Sequence[Tag], result: Result
    ) -> None:
        self.context = context
        self.row = context.row
        self.options = context.options
        self.services = context.services
        self.progress = context.progress
        self.records = context.repositories.records
        self.staging = context.repositories.staging
        self.spec = spec
        self.seen = seen
        self.plan = plan
        self.tags = [tag for tag in tags if str(tag) in plan.tags]
        self.result = result
        self.uploads = Uploads(context, spec)
        if plan.image:
            self.image = plan.image

    def start(self) -> None:
        try:
            self._start()
        except BaseException:
            self.uploads.close()
            raise

    def finish(self, later: Sequence[Row]) -> None:
        """`later` are the rows still to be built, whose cache a prune keeps."""
        with closing(self.uploads):
            self._finish(later)

    def _start(self) -> None:
        if self.plan.action == "nothing":
            return
        self._fail_early()
        if self.plan.action == "build":
            self._build()
        else:
            share_wheels(self.context, self.spec)
        if self._is_inspected_here:
            self._run_gate(self._inspector, self._on_engine(), None)
            self._upload()

    @property
    def _is_inspected_here(self) -> bool:
        """Before it goes to its runner. As with `stage`, an image that fails inspection is not worth its upload."""
        is_uploaded = self.plan.image and self.plan.image.remote
        return self.context.gates_from_registry and not self.plan.passed and not is_uploaded

    @property
    def _inspector(self) -> Runner:
        return self.services.runner(DEFAULT_RUNNER, self.row, self.progress)

    def _finish(self, later: Sequence[Row]) -> None:
        if self.plan.hold:
            self._sign_published()
            return
        if self.plan.action in ("build", "retest"):
            self._gate()
        if self.options.goal == "stage":
            self._stage()
        if self.options.goal == "publish":
            self._publish(later)
        self._name_the_image()
        if self.options.prune and self.image.remote and self.plan.action in ("build", "retest"):
            self.context.runner.prune(self.image.remote.config)
        if self.options.prune and self.context.uses_engine:
            self._prune(later)

    def _fail_early(self) -> None:
        """A missing emulator, GPU or login shows before any time is spent."""
        if self.plan.action != "retag":
            self.context.runner.require_architecture(self.row.target.architecture)
        if self._is_inspected_here:
            self._inspector.require_architecture(self.row.target.architecture)
        if self.options.trains and self.row.claims.needs_gpu and not self.plan.passed:
            self.context.choose_device(self.plan.image, self.row.claims)
        remote = self.plan.image.remote if self.plan.image else None
        if self.staging and not remote:
            self.staging.check_push()
        if self.options.goal == "publish":
            self.records.check_push()
            check_signing(self.row, self.records, remote.manifest.digest if remote else None)

    def _build(self) -> None:
        bases = self.services.bases(self.row)
        self.progress.note(f"Building, as {self.plan.reason}.")
        for name, base in bases.items():
            if base.local_only:
                self.progress.warn(f"No registry gave {name}, so this engine's own copy is used.")
        with source_wheels(self.context, self.spec), self.progress.step("build") as step:
            config = build_image(
                self.services.store, self.spec, bases, step, expired=self.plan.expired, to=self.uploads
            )
        if self.row.has_lock and (parts := breakdown(step_sizes(self.services.engine, config.reference))):
            self.progress.note(f"Unpacked: {parts}.")
        self.image = Image(config, None, config.reference)

    def _gate(self) -> None:
        if self.plan.action == "retest":
            self.progress.note(f"Testing the image that exists, as {self.plan.reason}.")
        config = self._upload().config if self.context.gates_from_registry else self._on_engine()
        device = partial(self.context.choose_device, self.image) if self.options.trains else None
        self._run_gate(self.context.runner, config, device)

    def _run_gate(self, runner: Runner, config: ImageConfig, device: Callable[[Claims], Gpus | NoGpu] | None) -> None:
        """Without a `device` it only inspects, which can fail an image but not pass one."""
        claims, gate_id = self.row.claims, self.context.gate_id
        verdict = run_gate(runner, config, claims, device=device, timeout=self.row.timeout, progress=self.progress)
        self.result.findings, self.result.trials = verdict.findings, verdict.trials
        if device or not verdict.passed:
            receipt = self.image.receipt.after(verdict, gate_id, claims.needs_gpu, self.context.runner_name)
            self.image = replace(self.image, receipt=receipt)
            for image_id in self.image.ids:
                save_listing(image_id, verdict.listing)
                save_local_receipt(image_id, self.image.receipt)
        if not verdict.passed:
            self._cancel_passes()
            raise ImageError(verdict.failure, verdict.hint, output=verdict.output)
        self.result.passed = self.image.receipt.best(gate_id) if device else None

    def _cancel_passes(self) -> None:
        if self.options.goal != "publish" or not self.image.remote:
            return
        for repository in self.records.sources:
            try:
                store_receipt(repository, self.image.ids[0], self.image.receipt, only_to_update=True)
            except RegistryError as error:
                self.progress.warn(
                    f"The image's earlier passes in {repository.name} are not cancelled. {error.message}"
                )

    def _on_engine(self) -> ImageConfig:
        return read_config(self.services.engine, self.image.local_id or self._download())

    def _download(self) -> str:
        remote, store = self._upload(), self.services.store
        with self.progress.step("pull") as step:
            store.note_name(self.spec, remote.reference)
            pull(self.services.engine, remote.reference, step, remote.manifest.size, self.row.platform)
            step.summary = f"{size_text(remote.manifest.size)} from {remote.repository.name}"
        found = store.find_id(remote.reference)
        if found is None or found not in self.image.ids:
            raise RegistryError(f"The engine pulled another image than {remote.reference}.", "Run again.")
        self.image = replace(self.image, local_id=found)
        return found

    def _upload(self) -> Remote:
        """The image in a registry: where it is already, else under its working tag."""
        if self.image.remote:
            return self.image.remote
        repository = self.uploads.repository
        self._refuse_sandbox_image([repository])
        with self.progress.step("push") as step:
            manifest = push(self.uploads, self.image.config, step)
        remote = remote_of(repository, manifest)
        if self.staging and self.plan.action != "build":  # the labels of a new image tell the time
            mark_staged(self.staging, remote)
        self.image = replace(self.image, remote=remote)
        return remote

    def _stage(self) -> None:
        is_published = not self.seen.inventory.behind(self.image) and bool(self.records.published)
        if not self.image.remote:
            self._upload()
        elif self.staging and not is_published:  # it was uploaded before, and awaits its GPU job again
            mark_staged(self.staging, self.image.remote)

    def _publish(self, later: Sequence[Row]) -> None:
        passed = self.result.passed
        assert passed, "only a pass leads here"
        self._refuse_sandbox_image(self.records.sources)
        reason = self.plan.reason if self.plan.action == "build" else ""
        own = RowImage(self.row, self._upload(), self.image.receipt, passed, reason, self.spec)
        if self.plan.action == "nothing":
            if self.image.receipt_needs_upload:  # only this machine knew of the pass, or the receipt was damaged
                self.records.check_privacy()
                store_receipt_and_sbom(self.records, own, self.progress)
                end_with_users_tag(self.records, [tag.name for tag in self.tags])
            self._sign_published()
            return
        with self.progress.step("publish") as step:
            self.uploads.send_to_other_registries(own.image.manifest, step)
            publication = self._with_siblings(own, later, step) if self.row.siblings else self._alone(own)
            if publication is None:
                step.summary = awaiting_text(self.result.awaits)
                return
            check_holds = partial(self._require_no_hold, publication.images[1:])
            self.result.changes = publish(self.records, [publication], "publish", check_holds, step, self.progress)
            step.summary = ", ".join(map(str, self.tags)) or "no tag"
            if not passed.is_complete:
                step.summary += f" ({NOT_ON_GPU})"

    def _alone(self, own: RowImage) -> Publication:
        is_same, result = partial(is_same_build, self.image), self.result
        return Publication(TagMove(self.tags, own.image.manifest, is_same, result.moved, result.maybe_moved), [own])

    def _with_siblings(self, own: RowImage, later: Sequence[Row], step: Step) -> Publication | None:
        """Store the image where the siblings' runs find it, and then look for theirs. Return None if one is awaited."""
        result, manifest, key = self.result, own.image.manifest, short(self.spec.recipe)
        store_image(self.records, own, step, self.progress)
        for home in self.records.homes:
            if manifest not in WORKING.read(home, key):
                WORKING.write(home, key, manifest)
        forced = [row.id for row in later] if self.options.force else []
        siblings = observe_siblings(self.row, self.records, require_gpu=self.options.require_gpu)
        found = match_siblings(siblings, self.image, forced)
        result.awaits = found.awaited
        if found.awaited:
            return None
        for name in found.not_on_gpu:
            self.progress.warn(f"The tags also get the image of {name}, which is {NOT_ON_GPU}.")
        images = [replace(own, spec=None)]  # its SBOM is written, or the warning is given
        for row in self.row.siblings:
            image = found.passed[row.id]
            assert image.remote, "a sibling's image is found in a registry"
            images.append(RowImage(row, image.remote, image.receipt, image.receipt.last_pass))
        index = Index({each.row.platform: each.image for each in images})
        result.index = index.manifest.digest
        move = TagMove(self.tags, index.manifest, index.may_replace, result.moved, result.maybe_moved)
        return Publication(move, images)

    def _require_no_hold(self, siblings: Sequence[RowImage]) -> None:
        """Stop if a rollback has withdrawn these contents while this run was at work."""
        holds = holds_on(self.spec, self.records, [self.image])
        holds = [hold for hold in holds if hold not in self.seen.holds_of_others]
        for each in siblings:
            found = find_holds(self.records, [hold_key(each.image.config.labels)])
            holds += [hold for hold in found if hold.is_about(RowTags(each.row))]
        if holds:
            message = f"This run moved no tag, as {holds[0].summary} while it was at work."
            raise RegistryError(message, release_advice(self.row.id))

    def _sign_published(self) -> None:
        """Sign an image that was published before `sign` was set, and the index that names it."""
        digest = self.plan.image.digest if self.plan.image else None
        if self.plan.signs and digest:
            self.records.check_privacy()
            for each in (digest, *self.seen.inventory.indexes_of(digest)):
                sign(self.row, self.records, each, self.progress)
            end_with_users_tag(self.records, self.row.tag_names)

    def _refuse_sandbox_image(self, repositories: Sequence[Repository]) -> None:
        if STAND_IN not in self.image.config.labels:
            return
        for repository in repositories:
            if not is_loopback(repository.connection.host):
                advice = "Build it on a real Docker engine, with --force."
                raise MachineError(f"An image on the sandbox's stand-in base may not go to {repository.name}.", advice)

    def _name_the_image(self) -> None:
        remote = self.image.remote
        self.result.digest = remote.manifest.digest if remote else None
        if self.tags and not self.result.awaits:
            self.result.image = str(self.tags[0])
        elif remote:
            self.result.image = remote.reference
        else:
            self.result.image = local_name(self.spec)

    def _prune(self, later: Sequence[Row]) -> None:
        later_specs = []
        for row in later:
            with suppress(KilnError):  # that row will report it
                later_specs.append(build_spec(row, current_lock(row)))
        with self.progress.step("prune") as step:
            self.services.store.prune(self.spec, later_specs)
            step.summary = "freed the image, and the cache that no later row needs"
        if not self.image.remote:
            self.result.image = None
