"""Starts an image that has Python and no torch, as the gate would after inspection."""

from torchkiln.gate.checks.facts import Case, Facts, Torch
from torchkiln.gate.launcher import Launcher
from torchkiln.gate.start import start_image
from torchkiln.row import Claims

SERVER = ("python", "-m", "http.server", "8000")


def case_of(image):
    return Case(Facts("3.10.15", 0, executable="/usr/local/bin/python"), Torch(version="2.0.0"), image, Claims())


def start(runner, image):
    return start_image(Launcher(runner, image, 600), case_of(image))


def levels(started):
    return {finding.check: finding.level for finding in started.findings}
