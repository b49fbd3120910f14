"""Builds the targets of the Dockerfiles beside this file, and inspects them on the real engine."""

import os
import ssl
import subprocess
import uuid
from contextlib import contextmanager
from pathlib import Path

from torchkiln.engine.images import read_config
from torchkiln.gate.inspection import inspect
from torchkiln.row import Claims
from torchkiln.runners.docker.runner import DockerRunner

BROKEN = {
    "packages-mismatched": {
        "torchvision-mismatch": "error",
        "cpp-extension-broken": "warning",
        "two-cuda-majors": "warning",
    },
    "numpy-2": {"numpy-mismatch": "error"},
    "torch-relabelled": {"torch-version": "error"},
    "libraries-lost": {
        "cuda-library-missing": "error",
        "cuda-library-damaged": "error",
        "cuda-library-unreadable": "warning",
    },
    "libraries-misplaced": {"nvrtc-name-missing": "warning", "cuda-library-shadowed": "error"},
    "variables-wrong": {
        "devices-hidden": "error",
        "no-compute-capability": "error",
        "no-kubernetes-driver-path": "warning",
        "driver-floor-too-high": "warning",
        "unnamed-user": "warning",
        "credential-left-in": "error",
    },
    "driver-in-the-way": {
        "stub-driver-on-path": "error",
        "driver-baked-in": "warning",
        "compat-driver-first": "warning",
        "devices-not-requested": "warning",
    },
    "extensions-wrong": {
        "extension-for-other-gpus": "error",
        "extension-without-cuda": "error",
        "extension-broken": "error",
    },
    "entrypoint-in-the-way": {"devices-hidden": "error", "stub-driver-on-path": "error"},
    "system-broken": {
        "python-module-missing": "error",
        "script-broken": "error",
        "entrypoint-broken": "error",
        "variable-refused": "error",
        "no-ca-certificates": "warning",
        "cache-not-writable": "warning",
        "tmp-not-writable": "warning",
    },
    "start-up-exits": {"probe-failed": "error"},
}


@contextmanager
def built_target(engine, base, target, dockerfile="Dockerfile", **arguments):
    tag = f"torchkiln-test-fault:{target}-{uuid.uuid4().hex[:8]}"
    build = ["docker", "buildx", "build", "--load", "--tag", tag, "--target", target, "--build-arg", f"IMAGE={base}"]
    build += ["--file", str(Path(__file__).with_name(dockerfile))]
    build += [f"--build-arg={name}={value}" for name, value in arguments.items()]
    build += ["--network", os.environ.get("TORCHKILN_NETWORK", "default")]
    build += ["--secret", f"id=ca,src={ssl.get_default_verify_paths().cafile}", str(Path(__file__).parent)]
    built = subprocess.run(build, env=engine.cli_env, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    try:
        yield tag
    finally:
        engine.client.images.remove(tag)


def inspect_target(engine, base, target, timeout=300, **claims):
    claimed = Claims(**{"cuda": "11.7", "torch": "2.0.0", **claims})
    with built_target(engine, base, target) as tag:
        return inspect(DockerRunner(engine), read_config(engine, tag), claimed, timeout)


def levels(inspection):
    return {finding.check: finding.level for finding in inspection.findings}
