"""Checks what an image holds besides torch: other GPU packages, the programs that packages call, files and sessions."""

import re
from collections import defaultdict
from collections.abc import Iterator

from packaging.specifiers import SpecifierSet

from torchkiln.compat.cuda_packages import CudaPackages
from torchkiln.gate.checks import advice, extensions
from torchkiln.gate.checks.advice import PROGRAMS, apt_line
from torchkiln.gate.checks.facts import Case, GpuLibrary, Session, is_in_volume
from torchkiln.gate.checks.system import ran_as_the_images_user
from torchkiln.gate.findings import Finding, Level, listed


def unloadable_packages(case: Case) -> dict[str, list[GpuLibrary]]:
    """Return the packages none of whose CUDA libraries can load. Many ship one for each CUDA, or an optional one."""
    by_package = defaultdict(list)
    for library in case.facts.gpu_libraries:
        by_package[library.package].append(library)
    with_extensions = {case.facts.modules.get(module) for module in extensions.by_package(case)}
    return {
        package: libraries
        for package, libraries in by_package.items()
        if case.is_for_gpus and package not in with_extensions and all(each.lacks for each in libraries)
    }


def gpu_packages(case: Case) -> Iterator[Finding]:
    for package, libraries in unloadable_packages(case).items():
        lacking = [name for each in libraries for name in each.lacks]
        yield Finding(
            "gpu-package-broken",
            "error",
            f"{package} {case.facts.packages.get(package)} cannot use a GPU, as it needs {listed(lacking)}, which this "
            f"CUDA {case.cuda} image lacks. It fails, or runs on the CPU.",
            _fix_gpu_package(case, package),
        )


def _fix_gpu_package(case: Case, package: str) -> str:
    table = CudaPackages(case.torch.version or "", case.target)
    releases, version = table.limits().get(package), case.version_of(package)
    if releases and not (version and version in SpecifierSet(releases)):
        return f'Run `pip install "{package}{releases}"`, as those releases are built for {table.description}.'
    if releases is None and (other := table.replacement(package)) and other != package:
        return f'Run `pip uninstall -y {package} && pip install "{other}"`.'
    return f"Install the build of {package} for CUDA {case.cuda}, or add the libraries that it lacks."


def editable_sources(case: Case) -> Iterator[Finding]:
    for package, folder in case.facts.lost_sources.items():
        if not is_in_volume(case.image, folder):
            yield Finding(
                "editable-source-missing",
                "error",
                f"{package} is an editable install of {folder}, and that folder is absent or empty.",
                f"Install it without `-e`, or keep {folder} in the image. If users mount it, add `VOLUME {folder}`.",
            )


def programs(case: Case) -> Iterator[Finding]:
    for package in case.facts.asked_for:
        program, apt_package = PROGRAMS.get(package, (None, ""))
        if program and program not in case.facts.programs:
            seen = f"{package} calls the program {program}, which is not on PATH."
            yield Finding("program-missing", "warning", seen, apt_line(apt_package))


def files(case: Case) -> Iterator[Finding]:
    walk = case.facts.files
    if walk.damaged:
        fix = "Download it again, with a command that fails on an error, such as `curl --fail --location`."
        if any("LFS" in what for what in walk.damaged.values()):
            fix = "Run `git lfs pull` before the build. In GitHub Actions, give the checkout `lfs: true`."
        seen = listed(f"{path} is {what}" for path, what in walk.damaged.items())
        yield Finding("weights-damaged", "warning", f"Weights cannot be loaded: {seen}.", fix)
    if walk.high_owners:
        path, owner = next(iter(walk.high_owners.items()))
        yield Finding(
            "owner-id-too-high",
            "warning",
            f"Rootless Docker and Podman cannot unpack the image, as files such as {path} belong to the id {owner}.",
            "Use ids below 65536, in the step that makes the files: `tar --no-same-owner`, or `COPY --chown`. "
            "A later `chown` leaves the earlier layer as it is.",
        )


def environment(case: Case) -> Iterator[Finding]:
    for complaint, command in case.facts.complaints.items():
        is_for_the_host = advice.NEEDS_DRIVER.search(complaint) or "/usr/local/nvidia/" in complaint
        if is_for_the_host or ("Permission denied" in complaint and not ran_as_the_images_user(case)):
            continue
        seen = f"`{command}` does nothing, and still prints: {complaint}"
        yield Finding("environment-broken", "warning", seen, _fix_complaint(complaint))


def _fix_complaint(complaint: str) -> str:
    if "preloaded" in complaint:
        return "Install that library, or take it out of LD_PRELOAD."
    if "setlocale" in complaint:
        return "Set LANG and LC_ALL to C.UTF-8, or generate that locale."
    if "no version information" in complaint:
        return "Take that library's folder off LD_LIBRARY_PATH, as it hides the system's own copy."
    return "Correct or remove the line of the start-up file that causes this."


def sessions(case: Case) -> Iterator[Finding]:
    kernels = [each for each in case.facts.sessions if each.kind == "kernel"]
    if kernels and not any(each.has_torch for each in kernels):
        starts_jupyter = re.search("jupyter|notebook", " ".join((*case.image.entrypoint, *case.image.cmd)))
        level: Level = "error" if starts_jupyter else "warning"
        yield Finding(
            "kernel-lacks-torch",
            level,
            f"A notebook does not get the image's torch: in the kernel {kernels[0].name}, {_what_it_has(kernels[0])}.",
            f"Run `pip install ipykernel && {case.facts.executable} -m ipykernel install --prefix "
            f"{kernels[0].prefix}`. For a row, add ipykernel to `packages`.",
        )
    for login in case.facts.sessions:
        if login.kind != "kernel" and not login.has_torch and ran_as_the_images_user(case):
            where = "after a login over ssh" if login.kind == "ssh" else "in a login shell, as in Jupyter's terminal"
            folder = case.facts.executable.rpartition("/")[0]
            yield Finding(
                "login-lacks-torch",
                "warning",
                f"A login does not get the image's torch: {where}, {_what_it_has(login)}.",
                f"Run `echo 'export PATH={folder}:$PATH' >/etc/profile.d/torch.sh`, and see that no .bashrc puts "
                "another Python before it.",
            )


def _what_it_has(session: Session) -> str:
    if session.other_torch:
        return f"Python imports another one, from {session.other_torch}"
    return session.error or "Python has none"
