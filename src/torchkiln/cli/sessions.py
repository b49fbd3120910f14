"""Registers the `build-cudaX.Y` nox sessions, with one parameter for each row."""

import argparse
import logging
from pathlib import Path
from typing import NoReturn

import nox

from torchkiln.cli.guard import add_row_secrets, guarded
from torchkiln.cli.terminal import Terminal
from torchkiln.errors import INTERRUPTED, Bug, ConfigError
from torchkiln.matrix import load, session_of
from torchkiln.row import Row

FLAGS = ("no-push", "no-build", "dry-run", "allow-cpu", "require-gpu", "force", "locked", "prune", "verbose")


def register(file: Path) -> None:
    rows: list[Row] = []

    def read(_: Terminal) -> int:
        rows.extend(load(file))
        return 0

    if code := guarded(read):
        raise SystemExit(code)  # an exception here would be a long traceback, even for `nox -l`
    sessions: dict[str, list[Row]] = {}
    for row in rows:
        sessions.setdefault(session_of(row)[0], []).append(row)
    for name, members in sessions.items():
        _add_session(name, members, rows)


def _add_session(name: str, members: list[Row], rows: list[Row]) -> None:
    # Parameters are ids, not rows: `nox --report` needs JSON.
    def build(session: nox.Session, row: str) -> None:
        position = [each.id for each in rows].index(row)
        if session._runner.global_config.install_only:
            session.skip("there is nothing to install")
        flags = session.posargs
        logging.disable(logging.DEBUG)  # nox shows every library's debug log, with each URL that it asks for
        try:
            code = guarded(lambda terminal: _run(terminal, rows[position:], flags), verbose="--verbose" in flags)
        finally:
            logging.disable(logging.NOTSET)
        if code == INTERRUPTED:
            raise KeyboardInterrupt
        if code == Bug.exit_code:
            raise SystemExit(code)  # nox itself has only 1, which here means that an image failed
        if code:
            session.error(f"exit code {code}")

    build.__doc__ = "Build, gate and publish."
    parameters = [nox.param(row.id, id=session_of(row)[1], tags=["build"]) for row in members]
    nox.session(nox.parametrize("row", parameters)(build), name=name, venv_backend="none", default=False)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message.capitalize()}.", f"After `--` come: {' '.join(f'--{flag}' for flag in FLAGS)}")


def _run(terminal: Terminal, rows: list[Row], posargs: list[str]) -> int:
    """Build, gate and publish the first of `rows`. The others are the rows that may run later."""
    from torchkiln.cli.commands.run import run_rows  # listing the sessions need not wait for Docker's SDK
    from torchkiln.pipeline.results import Options

    add_row_secrets(rows[:1])
    parser = _Parser(add_help=False, allow_abbrev=False)
    for flag in FLAGS:
        parser.add_argument(f"--{flag}", action="store_true")
    flags = vars(parser.parse_args(posargs))
    del flags["verbose"]
    options = Options(goal="test" if flags.pop("no_push") else "publish", **flags)
    return run_rows(terminal, rows[:1], options, later=rows[1:])
