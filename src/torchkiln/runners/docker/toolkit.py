"""Turns the errors with which Docker and NVIDIA's Container Toolkit refuse a GPU into advice."""

import re

from torchkiln.errors import MachineError

INSTALL_TOOLKIT = (
    "Install NVIDIA's driver and Container Toolkit on the engine's host, run "
    "`sudo nvidia-ctk runtime configure --runtime=docker`, and restart Docker."
)
NO_SUCH_ROUTE = re.compile(
    "could not select device driver|failed to discover GPU vendor|unresolvable CDI devices"
    "|unknown or invalid runtime name"
    "|no adapters were found"  # Docker Desktop on a PC without a card
    '|nvidia-container-runtime"?: (executable file not found|no such file)'  # removed, but still in daemon.json
)
NO_DRIVER = re.compile(
    "libnvidia-ml.so.1: cannot open|driver not loaded"
    # The same from NVIDIA's runtime, which since 1.18 asks the driver itself.
    "|ERROR_LIBRARY_NOT_FOUND|Driver Not Loaded|failed to initialize dxcore|no driver store paths found"
)
UNMET_REQUIREMENT = re.compile(r"unsatisfied condition: ([^\s,:]+)")
NVML_HINTS = {
    "NVML: Unknown Error": (
        "The container may not open the card. Unless Docker is rootless, set `no-cgroups = false` in "
        "/etc/nvidia-container-runtime/config.toml."
    ),
    "NVML: Insufficient Permissions": "Let the engine's user open /dev/nvidia*, and check SELinux's labels on them.",
}
STALE_CDI = (
    "The CDI specification is out of date, as after an update of the driver. Reboot, or write it again with "
    "`sudo nvidia-ctk cdi generate --output=FILE`, for each nvidia.yaml that /var/run/cdi and /etc/cdi hold."
)
# runc's words for a mount whose source is gone, in new and in old releases. From Docker 29.2, --gpus uses CDI too.
MOUNT_FAILED = "(?:failed to fulfil mount request|error mounting)"
TOOLKIT_HINTS = {
    "unsatisfied condition": "Update the host's NVIDIA driver, or gate this row on a machine with a newer one.",
    "version mismatch": "The host's NVIDIA driver was updated while it was loaded. Reboot the host.",
    NO_DRIVER.pattern: (
        "The toolkit is installed but NVIDIA's driver is not. Install it, so that `nvidia-smi` works on the host. "
        "On a host without a card, remove the toolkit and restart Docker."
    ),
    r"bpf_prog_query|devices\.allow": (
        "The toolkit may not change the container's cgroup, as under rootless Docker. Run "
        "`sudo nvidia-ctk config --set nvidia-container-cli.no-cgroups --in-place`, or use CDI."
    ),
    "file exists": "This host's toolkit refuses an image that holds driver files. Update it, or remove them.",
    f"{MOUNT_FAILED}.*nvidia-persistenced/socket": (
        "The CDI specification names the socket of a service that has stopped. Run "
        "`sudo systemctl start nvidia-persistenced`. If that fails after an update of the driver, reboot."
    ),
    f"CDI|{MOUNT_FAILED}.*no such file": STALE_CDI,
}


def toolkit_error(said: str) -> MachineError:
    hints = (hint for pattern, hint in TOOLKIT_HINTS.items() if re.search(pattern, said))
    # The engine wraps the toolkit's one useful line in five layers of its own.
    cause = re.search(rf"nvidia-container-cli[^:\s]*: .*|{MOUNT_FAILED}.*", said)
    return MachineError(
        f"Docker could not start a container with a GPU: {cause[0].removesuffix(': unknown') if cause else said}",
        next(hints, INSTALL_TOOLKIT),
    )
