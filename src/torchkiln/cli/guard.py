"""What every task runs under."""

from collections.abc import Callable

from torchkiln.cli.failures import reporting_failures
from torchkiln.cli.known_secrets import add_host_secrets
from torchkiln.cli.terminal import Terminal


def guarded(command: Callable[[Terminal], int], *, json: bool = False, verbose: bool = False) -> int:
    """Run a task with this machine's secrets masked and its failures reported. Return its exit code."""

    def with_secrets_masked(terminal: Terminal) -> int:
        add_host_secrets()
        return command(terminal)

    return reporting_failures(with_secrets_masked, json=json, verbose=verbose)
