"""The GitLab CI file of a project."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path

from torchkiln.cli.ci_files import CiFiles, fill, from_folder, most_common, name_of, source_of, top_of
from torchkiln.cli.commands.plan import publishes_without_gpu_runner
from torchkiln.cli.registries import Registry, hosts_of, registries
from torchkiln.errors import ConfigError
from torchkiln.matrix.platforms import runner_labels
from torchkiln.row import HOSTED_RUNNER, Row
from torchkiln.target import AMD64, Architecture

MAIN_FILE = ".gitlab-ci.yml"
# The user and the password, from the cloud identity of the runner itself.
CLOUD_LOGINS = {
    "ecr": 'AWS "$(aws ecr get-login-password --region {place})"',
    "google": 'oauth2accesstoken "$(gcloud auth print-access-token)"',
    "acr": "00000000-0000-0000-0000-000000000000"
    ' "$(az acr login --name {place} --expose-token --output tsv --query accessToken)"',
}


def gitlab_files(file: Path, rows: Sequence[Row]) -> CiFiles:
    top, versions = top_of(file)
    name, source = name_of(versions), source_of(top)
    found = registries(hosts_of(rows), ("ecr", "google", "acr"))
    to_do = [
        f"For {registry.host}, unless it is GitLab's own, set the CI/CD variables {registry.user} and "
        f"{registry.password}."
        for registry in found
        if registry.user
    ]
    if not source:
        to_do.append("Set the CI/CD variable TORCHKILN_SOURCE, as in git+https://github.com/OWNER/torchkiln@COMMIT.")
    path, main = MAIN_FILE, top / MAIN_FILE
    if main.is_file() and f"\n.{name}:" not in main.read_text("utf-8", "replace"):  # the team's, or another matrix's
        path = f".gitlab/{name}.yml"
        to_do.append(f"Under `include:` in {MAIN_FILE}, add `- local: /{path}`.")
    return CiFiles(from_folder(file, top, {path: _render(versions, rows, found, source)}), to_do)


def _render(versions: Path, rows: Sequence[Row], found: Sequence[Registry], source: str) -> str:
    by_default = ["log_in_to_gitlab"] if all(row.embedded for row in rows) else []
    name = name_of(versions)
    by_architecture: dict[Architecture, list[Row]] = {}
    for row in rows:
        by_architecture.setdefault(row.target.architecture, []).append(row)
    has_several = len(by_architecture) > 1
    values = {
        "NAME": name,
        "VERSIONS": _yaml(f"./{versions.as_posix()}"),
        "LOCKS": _yaml((versions.parent / "locks").as_posix()),
        "SOURCE": _yaml(source),
        "RUNNER": _runner(next(iter(by_architecture.values()))),
        "LOGINS": "\n".join([*by_default, *map(_login, found)]),
    }
    text = fill("gitlab", values) + (fill("gitlab-lock", values) if has_several else "")
    for architecture, own_rows in by_architecture.items():
        needs_gpu = not all(map(publishes_without_gpu_runner, own_rows))
        gpu_runner = list(most_common(row.gpu_runner for row in own_rows))
        own = {
            "JOB": f"{name}-{architecture.name}" if has_several else name,
            "ONLY": f" --only {architecture.name}" if has_several else "",
            "OWN_RUNNER": f"tags: {_runner(own_rows)}" if has_several else "",
            "GPU_RUNNER": _yaml(gpu_runner or _tags("gpu", architecture)),
            "TASK": "stage" if needs_gpu else "push-all",
        }
        text += fill("gitlab-rows", values | own) + (fill("gitlab-gpu", values | own) if needs_gpu else "")
    return text


def _runner(rows: Sequence[Row]) -> str:
    """For rows of one architecture. The default is one of GitHub's own, which means nothing here."""
    labels, architecture = most_common(row.ci_runner for row in rows), rows[0].target.architecture
    is_default = labels == runner_labels(HOSTED_RUNNER, architecture, adapt=True)
    return _yaml(_tags("docker", architecture) if is_default else list(labels))


def _tags(kind: str, architecture: Architecture) -> list[str]:
    return [kind] if architecture == AMD64 else [kind, architecture.name]


def _login(registry: Registry) -> str:
    host = shlex.quote(registry.host)
    if not registry.user:
        return f"log_in {host} {CLOUD_LOGINS[registry.kind].format(place=registry.place)}"
    with_password = f'log_in {host} "${{{registry.user}:?}}" "${{{registry.password}:?}}"'
    return f"if [[ $CI_REGISTRY == {host} ]]; then\n  log_in_to_gitlab\nelse\n  {with_password}\nfi"


def _yaml(value: str | list[str]) -> str:
    text = json.dumps(value, ensure_ascii=False)
    if "$" in text:
        raise ConfigError(f"GitLab would read a part of {text} as a variable.", "Rename it, without $.")
    return text
