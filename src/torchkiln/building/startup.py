"""The instructions for a row's `env`, `user`, `workdir`, `entrypoint` and `cmd`."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from torchkiln.row import Startup

SCRIPT = "user/add_user.sh"  # not in tools/, which is part of every wheel's cache key
USER_STEPS = """\
RUN --mount=from=torchkiln-files,source={script},target=/run/torchkiln/add_user.sh \\
    {command}
ENV PATH=$PATH:/opt/torchkiln/user-bin
"""


def env_steps(env: Mapping[str, str]) -> str:
    return "".join(f"ENV {name}={_quoted(value)}\n" for name, value in env.items())


def user_script(startup: Startup) -> dict[str, str]:
    """For the context `torchkiln-files`."""
    if startup.user is None or startup.user.uid == 0:
        return {}
    return {SCRIPT: Path(__file__).with_name("add_user.sh").read_text("utf-8")}


def first_steps(startup: Startup, user_steps: str = USER_STEPS) -> str:
    """Before those of the user's own Dockerfile, which so has the user and the folder, and still runs as root."""
    steps, user = "", startup.user
    if user and user.uid != 0:
        arguments = [str(user.uid), "" if user.gid is None else str(user.gid), user.name or "", startup.workdir or ""]
        command = json.dumps(["sh", "/run/torchkiln/add_user.sh", *arguments])
        steps = user_steps.format(script=SCRIPT, command=command)
    return steps + _workdir_step(startup)


def last_steps(startup: Startup, *, after_own_steps: bool) -> str:
    steps = _workdir_step(startup) if after_own_steps else ""
    if user := startup.user:  # by number, or Kubernetes cannot tell that it is not root
        steps += f"USER {user.uid}\n" if user.gid is None else f"USER {user.uid}:{user.gid}\n"
    for keyword, words in (("ENTRYPOINT", startup.entrypoint), ("CMD", startup.cmd)):
        if words is not None:
            steps += f"{keyword} {json.dumps(words)}\n"
    return f"\n{steps}" if steps else ""


def _workdir_step(startup: Startup) -> str:
    return f"WORKDIR {_quoted(startup.workdir)}\n" if startup.workdir else ""


def _quoted(text: str) -> str:
    return '"' + re.sub(r'([\\"$])', r"\\\1", text) + '"'
