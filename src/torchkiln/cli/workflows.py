"""The GitHub Actions files of a project. This repository's own come from the same templates."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from torchkiln.cli.ci_files import CiFiles, fill, from_folder, most_common, name_of, source_of, top_of
from torchkiln.cli.registries import GHCR, OIDC_SETTINGS, Registry, hosts_of, registries
from torchkiln.errors import ConfigError
from torchkiln.git import git
from torchkiln.row import HOSTED_RUNNER, Row

WORKFLOWS = ("pull-request", "publish", "upgrade")
LINT_SETTINGS = ".github/actionlint.yaml"
ACTIONS = {
    "CHECKOUT": "actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1",
    "UPLOAD": "actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0",
    "DOWNLOAD": "actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1",
    "DOCKER_LOGIN": "docker/login-action@4907a6ddec9925e35a0a9e82d7399ccc52663121 # v4.1.0",
    "AWS_LOGIN": "aws-actions/configure-aws-credentials@e6de054238d6b7531b4efff3b6587d9aade6a06c # v6.2.3",
    "GOOGLE_LOGIN": "google-github-actions/auth@7c6bc770dae815cd3e89ee6cdf493a5fab2cc093 # v3.0.0",
    "AZURE_LOGIN": "azure/login@f5d393ae46f8fde4be8b75f32e3fc50e654ad0ca # v3.0.1",
    "COSIGN_INSTALLER": "sigstore/cosign-installer@faadad0cce49287aee09b3a48701e75088a2c6ad # v4.0.0",
    "GRYPE": "anchore/scan-action/download-grype@e1165082ffb1fe366ebaf02d8526e7c4989ea9d2 # v7.4.0",
}
DEFAULT_REPOSITORY = """\
# Used only if the file names no `repository`. With -staging after it, likewise for `staging`.
TORCHKILN_DEFAULT_REPOSITORY: ghcr.io/${{ github.repository }}
"""


def workflow_files(file: Path, rows: Sequence[Row]) -> CiFiles:
    top, versions = top_of(file)
    default = git(top, "symbolic-ref", "refs/remotes/origin/HEAD").removeprefix("refs/remotes/origin/")
    texts = render(versions, rows, source_of(top), [default] if default else ["main", "master"])
    if any(top.glob(".github/actionlint.y*ml")):  # the team's own
        texts.pop(LINT_SETTINGS, None)
    to_do = [
        f"For {registry.host}, give the GitHub repository these secrets: {', '.join(_settings(registry))}."
        for registry in _registries(rows)
        if _settings(registry)
    ]
    if names := _signing_secrets(rows):
        to_do.append(f"To sign, give the GitHub repository these secrets: {', '.join(names)}.")
    return CiFiles(from_folder(file, top, texts), to_do)


def render(versions: Path, rows: Sequence[Row], source: str, branches: list[str]) -> dict[str, str]:
    """Paths, given and returned, are from the top of the repository. An empty `source` leaves it to a variable."""
    name, runner = name_of(versions), most_common(row.ci_runner for row in rows)
    values = {
        **ACTIONS,
        **_login_values(_registries(rows)),
        "NAME": name,
        "VERSIONS": _yaml(f"./{versions.as_posix()}"),
        "LOCKS": _yaml(f"./{(versions.parent / 'locks').as_posix()}"),
        "SOURCE": _yaml(source),
        "BRANCHES": _yaml([re.sub(r"([+!])", r"\\\1", branch) for branch in branches]),  # they are patterns
        "RUNNER": runner[0] if runner == HOSTED_RUNNER else _yaml(list(runner)),
    }
    values |= _signing_values(rows, has_identity="id-token" in values["MAY_PUSH"])
    is_one_runner = all(row.ci_runner == runner for row in rows)
    values["ROW_RUNNER"] = values["RUNNER"] if is_one_runner else _expression("matrix.row.runner")
    paths = {f".github/workflows/{name}-{workflow}.yml": workflow for workflow in WORKFLOWS}
    paths[f".github/actions/{name}/action.yml"] = "setup"
    if runner != HOSTED_RUNNER:
        paths[LINT_SETTINGS] = "actionlint"
    return {path: fill(template, values) for path, template in paths.items()}


def _registries(rows: Sequence[Row]) -> list[Registry]:
    by_default = [GHCR] if all(row.embedded for row in rows) else []
    return registries(list(dict.fromkeys([*by_default, *hosts_of(rows)])))


def _settings(registry: Registry) -> tuple[str, ...]:
    return (registry.user, registry.password) if registry.user else OIDC_SETTINGS.get(registry.kind, ())


def _login_values(found: Sequence[Registry]) -> dict[str, str]:
    """An action can read no secret, so each job hands them over as inputs."""
    names = list(dict.fromkeys(name for registry in found for name in _settings(registry)))
    passwords, kinds = {registry.password for registry in found}, {registry.kind for registry in found}
    declared, given, checked = [], [], []
    for name in names:
        declared.append(f'{_input(name)}:\n  description: The secret {name}.\n  default: ""')
        value = f"secrets.{name}" if name in passwords else f"vars.{name} || secrets.{name}"
        given.append(f"{_input(name)}: {_expression(value)}")
        checked.append(f"{name}: {_expression(f'inputs.{_input(name)}')}")

    steps = [fill("logins/check", {"NAMES": " ".join(names), "SETTINGS": "\n".join(checked)})] if names else []
    steps += [_login_steps(registry, number) for number, registry in enumerate(found, 1)]
    oidc = ["id-token: write # to log in to the registry"] if kinds & OIDC_SETTINGS.keys() else []
    on_ghcr = "ghcr" in kinds
    return {
        "INPUTS": "\n".join(declared),
        "SECRETS": "\n".join(given),
        "HOSTS": _yaml(" ".join(registry.host for registry in found)),
        "LOGINS": "\n".join(steps),
        "DEFAULT_REPOSITORY": DEFAULT_REPOSITORY if on_ghcr else "",
        "MAY_READ": "\n".join([*oidc, "packages: read # to see what is on GHCR"] if on_ghcr else oidc),
        "MAY_PUSH": "\n".join([*oidc, "packages: write # to push to GHCR"] if on_ghcr else oidc),
    }


def _signing_secrets(rows: Sequence[Row]) -> list[str]:
    """A key service needs none: it takes the job's login."""
    keys = {row.sign.key for row in rows if row.sign and row.sign.key}
    variables = sorted(match[1] for key in keys if (match := re.fullmatch(r"env://(\w+)", key, re.ASCII)))
    has_password = variables or any("://" not in key for key in keys)
    return [*variables, "COSIGN_PASSWORD"] if has_password else []


def _signing_values(rows: Sequence[Row], *, has_identity: bool) -> dict[str, str]:
    is_keyless = any(row.sign and not row.sign.key for row in rows)
    return {
        "COSIGN": f"- uses: {ACTIONS['COSIGN_INSTALLER']}" if any(row.sign for row in rows) else "",
        "MAY_SIGN": "id-token: write # to sign" if is_keyless and not has_identity else "",
        "SIGNING_SECRETS": "\n".join(f"{name}: {_expression(f'secrets.{name}')}" for name in _signing_secrets(rows)),
    }


def _login_steps(registry: Registry, number: int) -> str:
    values = {
        "ID": f"cloud-{number}",
        "HOST": _yaml(registry.host),
        "TITLE": _yaml(f"Log in to {registry.host}"),
        "PLACE": registry.place,
        "USER": _input(registry.user),
        "PASSWORD": _input(registry.password),
    }
    return fill(f"logins/{registry.kind}", ACTIONS | values)


def _input(setting: str) -> str:
    return setting.lower().replace("_", "-")


def _expression(text: str) -> str:
    return "${{ " + text + " }}"


def _yaml(value: str | list[str]) -> str:
    text = json.dumps(value, ensure_ascii=False)
    if "${{" in text:
        raise ConfigError(f"GitHub Actions would read {text} as an expression.", "Rename it, without ${{.")
    return text
