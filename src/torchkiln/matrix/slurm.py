"""The values of the `slurm` table."""

import re

from torchkiln.errors import ConfigError
from torchkiln.matrix import values
from torchkiln.wording import quoted

# torchkiln sets these sbatch options itself, or could not track a job that had them.
OURS = (
    *("--array", "--chdir", "--clusters", "--error", "--export", "--job-name", "--nodes", "--output", "--parsable"),
    *("--quiet", "--requeue", "--test-only", "--wait", "--wrap"),
)


def time_limit(value: object) -> str:
    typed = values.text(value)
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", typed, re.ASCII):
        raise ConfigError(f"{quoted(typed)} is not a time limit.", 'Write minutes, as 30, or "1:30:00".')
    return typed


def shared_folder(value: object) -> str:
    """Return a folder on the cluster. A relative path is refused, because a commit could then supply an image."""
    typed = values.text(value)
    if not typed.startswith(("/", "~", "$")):
        raise ConfigError(f"{quoted(typed)} is not an absolute path.", 'Write it as "/scratch/ada" or "$SCRATCH".')
    return typed


def option(value: object) -> str:
    typed = values.text(value)
    found = re.fullmatch(r"(--[a-z][a-z-]*)(=.*)?", typed)
    if not found:
        raise ConfigError(f"{quoted(typed)} is not one long option.", 'Write each with its value, as "--mem=16G".')
    if any(name.startswith(found[1]) for name in OURS):  # sbatch accepts any prefix of an option's name
        advice = "Set SLURM_CLUSTERS instead." if found[1].startswith("--cl") else "Leave it out."
        raise ConfigError(f"{found[1]} cannot be set, as torchkiln must follow each job.", advice)
    if re.search(r"\s--[a-z]", typed):
        raise ConfigError(f"{quoted(typed)} contains several options.", "Give each an entry of the list.")
    return typed
