"""Checks an image's config alone, which also works for an image that has no Python."""

from collections.abc import Iterator, Mapping

from torchkiln.gate.findings import Finding, listed
from torchkiln.gate.probe import credentials
from torchkiln.oci.image import ImageConfig
from torchkiln.target import Architecture, architecture_named


def platform(image: ImageConfig, claimed: Architecture) -> Iterator[Finding]:
    if image.platform.split("/")[:2] != ["linux", claimed.name]:
        is_supported = image.platform.startswith("linux/") and architecture_named(image.platform.split("/")[1])
        other = f" If {image.platform} is meant, set `platform`, or pass --platform to `check`." if is_supported else ""
        yield Finding(
            "platform",
            "error",
            f"The image is for {image.platform}, not {claimed.platform}.",
            f"Build with `--platform {claimed.platform}`, from a base that has that platform.{other}",
        )


def credentials_left_in(image: ImageConfig, files: Mapping[str, str]) -> Iterator[Finding]:
    """Report credentials in the image's variables, labels and history, and in the `files` that the probe flagged."""
    variables = credentials.in_variables(image.env)
    places = [f"the variable {name}" for name in variables]
    places += [f"the label {name}" for name in credentials.in_variables(image.labels)]
    places += [f"{path} ({what})" for path, what in files.items()]
    for step in image.history:
        for name in variables:  # the step that set it is no news
            step = step.replace(f"{name}={image.env[name]}", "")
        if what := credentials.in_command(step):
            places.append(f"the history ({what})")
    advice = (
        "Revoke it if the image has left this machine. Pass it with `RUN --mount=type=secret`: "
        "ENV, ARG and copied files all stay in the image."
    )
    if any(path.endswith("/direct_url.json") for path in files):
        advice += " pip and uv record the URL of a package in direct_url.json, so download the file and install that."
    if places:
        yield Finding(
            "credential-left-in",
            "error",
            f"A credential would be published with the image, in {listed(places, most=8)}.",
            advice,
        )
