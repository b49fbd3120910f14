"""Checks that the image's users can run its commands, write to PyTorch's caches and download over HTTPS."""

from collections.abc import Iterator

from torchkiln.gate.checks.advice import NEEDS_DRIVER
from torchkiln.gate.checks.facts import Case, is_in_volume, runs_as_root
from torchkiln.gate.findings import Finding, listed
from torchkiln.gate.probe.credentials import scrub

# Only a build of an extension reads it.
_ARCH_LIST = "TORCH_CUDA_ARCH_LIST"


def scripts(case: Case) -> Iterator[Finding]:
    dead = case.facts.dead_scripts
    for why in dict.fromkeys(dead.values()):
        paths = [path for path in dead if dead[path] == why]
        yield Finding(
            "script-broken",
            "error",
            f"{listed(paths)} cannot start: {'each' if paths[1:] else 'it'} {why}.",
            "Install the package again with this Python, as in `python -m pip install --force-reinstall --no-deps "
            "pip`. An environment that is copied from another stage must keep its path.",
        )


def default_command(case: Case) -> Iterator[Finding]:
    error, image = case.facts.command_error, case.image
    if not error or image.entrypoint or NEEDS_DRIVER.search(error):  # nvidia-smi comes with the GPU
        return
    if not is_in_volume(image, "".join(image.cmd[:1])):
        seen = f"`docker run` fails without a command, as the image's CMD {scrub(error, image.env)}."
        yield Finding("entrypoint-broken", "error", seen, "Correct CMD.")


def caches(case: Case) -> Iterator[Finding]:
    closed = case.facts.user.closed_caches
    if closed and ran_as_the_images_user(case):
        yield Finding(
            "cache-not-writable",
            "warning",
            f"The image's user cannot write {listed(closed.values())}, so downloads and compiled kernels fail.",
            f"Give the user a home, as with `useradd --create-home`, and `chown` what a build left there as root. "
            f"Or point {listed(closed)} at a folder that it can write.",
        )


def temporary_folder(case: Case) -> Iterator[Finding]:
    user = case.facts.user
    if user.closed_tmp and ran_as_the_images_user(case):
        seen = f"The image's user cannot write {user.closed_tmp}, where compilers, pip and data loaders keep files."
        yield Finding("tmp-not-writable", "warning", seen, f"Run `install -d -m 1777 {user.closed_tmp}`.")
    elif not user.tmp_is_for_all:
        seen = "Another user, as with `docker run --user`, cannot write /tmp."
        yield Finding("tmp-not-writable", "warning", seen, "Run `install -d -m 1777 /tmp`.")


def ran_as_the_images_user(case: Case) -> bool:
    """Return whether the probe ran as the image's own user. A cluster may put another in its place."""
    if runs_as_root(case.image):
        return case.facts.uid == 0
    return case.image.user.partition(":")[0] in (str(case.facts.uid), case.facts.user.name)


def certificates(case: Case) -> Iterator[Finding]:
    found = case.facts.certificates
    if found.dangling_variables:
        yield Finding(
            "no-ca-certificates",
            "warning",
            f"Downloads over HTTPS can fail, as the file in {listed(found.dangling_variables)} is not there.",
            "Give a CA that only the build needs with ARG, not with ENV.",
        )
    elif not found.trusts_any:
        yield Finding(
            "no-ca-certificates",
            "warning",
            "Python trusts no certificate, so no weights can be downloaded over HTTPS.",
            "Run `apt-get install ca-certificates`. If Python looks elsewhere for them, set SSL_CERT_FILE.",
        )


def torch_variables(case: Case) -> Iterator[Finding]:
    for name, error in case.facts.refused_variables.items():
        yield Finding(
            "variable-refused",
            "warning" if name == _ARCH_LIST else "error",
            f"torch {case.torch.version} refuses the value of {name}: {error}",
            f"Unset {name}, or give it a value that this release knows.",
        )
