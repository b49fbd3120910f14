"""Parses the command line of torchkiln-check.pyz, which runs `check --here` without invoke."""

import argparse
import sys
from dataclasses import fields
from typing import NoReturn

from torchkiln.cli.commands.check import CheckFlags, check_subject
from torchkiln.cli.failures import reporting_failures
from torchkiln.cli.flags import HELP, REPEATABLE, VALUES
from torchkiln.cli.terminal import Terminal
from torchkiln.errors import ConfigError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message[:1].upper()}{message[1:]}.", "See --help.")


def main() -> None:
    def check(terminal: Terminal) -> int:
        typed = vars(_parser().parse_args())
        del typed["json"], typed["verbose"]
        return check_subject(terminal, CheckFlags(**{**typed, "here": True}))

    sys.exit(reporting_failures(check, json="--json" in sys.argv, verbose="--verbose" in sys.argv))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(description="Says whether this machine trains on its GPU, and if not, why.", allow_abbrev=False)
    defaults = {each.name: each.default for each in fields(CheckFlags) if each.name not in ("image", "runner")}
    for name, default in {**defaults, "verbose": False, "json": False}.items():
        flag = f"--{name.replace('_', '-')}"
        if default is False:
            parser.add_argument(flag, action="store_true", help=HELP[name])
        elif name in REPEATABLE:
            parser.add_argument(flag, action="append", default=[], metavar=VALUES[flag], help=HELP[name])
        else:
            parser.add_argument(flag, default=default, metavar=VALUES.get(flag, "VERSION"), help=HELP[name])
    return parser
