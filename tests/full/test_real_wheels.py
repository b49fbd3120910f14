"""Compares the layers of much used ML wheels with what uv installs. Each is downloaded, compared and deleted."""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile

import pytest
import uv

from support.registries import serving
from support.wheels import write_layer
from torchkiln.layers import wheel
from torchkiln.layers.python import Python

# Each is taken at its newest release that has a wheel for this Python. They were chosen from memory, not from counts.
NEWEST = """
    torch torchvision torchaudio triton tensorflow keras jax jaxlib flax optax onnx onnxruntime onnxruntime-gpu
    nvidia-cublas-cu12 nvidia-cudnn-cu12 nvidia-nccl-cu12 nvidia-cuda-runtime-cu12 nvidia-cuda-nvrtc-cu12
    nvidia-cuda-nvcc-cu12 cupy-cuda12x bitsandbytes xformers faiss-cpu numba llvmlite
    numpy scipy pandas polars pyarrow h5py sympy scikit-learn scikit-image xgboost lightgbm
    catboost shap ray
    transformers tokenizers datasets accelerate diffusers peft trl safetensors huggingface-hub sentence-transformers
    timm einops lightning pytorch-lightning torchmetrics torch-geometric kornia open-clip-torch
    sentencepiece tiktoken spacy nltk gensim regex statsmodels optuna omegaconf networkx
    pillow opencv-python opencv-python-headless albumentations imageio imageio-ffmpeg av pycocotools ultralytics
    librosa soundfile gymnasium mujoco
    matplotlib tensorboard wandb mlflow gradio jupyterlab ipython ipykernel ipywidgets
    protobuf grpcio pydantic pyyaml ninja cmake cython pybind11
    pip setuptools wheel
"""
WHEELS = [
    *((name, "x86_64") for name in NEWEST.split()),
    # These have files that differ from their RECORD.
    ("decord==0.6.0", "x86_64"),
    ("torch==2.4.0", "aarch64"),
]
GLIBC_MINOR = 36  # as in the default base


def download(requirement, machine, folder):
    """Download the requirement's wheel with pip, and return its path."""
    platforms = {tag.platform for tag in Python(sys.version_info.minor, "", GLIBC_MINOR, machine).ranks} - {"any"}
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-cache-dir", "--no-deps", "--only-binary=:all:"]
    command += [f"--platform={platform}" for platform in sorted(platforms)]
    subprocess.run([*command, f"--dest={folder}", requirement], check=True)
    return next(folder.glob("*.whl"))


def install_with_uv(url, machine, prefix):
    command = [uv.find_uv_bin(), "pip", "install", "--quiet", "--no-config", "--no-cache", "--no-deps"]
    command += [f"--python={sys.executable}", f"--python-platform={machine}-manylinux_2_{GLIBC_MINOR}"]
    subprocess.run([*command, f"--prefix={prefix}", url], check=True, umask=0o022)
    (prefix / ".lock").unlink()


def hash_of(file):
    hasher = hashlib.sha256()
    while chunk := file.read(1 << 20):
        hasher.update(chunk)
    return hasher.hexdigest()


def hashes_in_layer(path):
    with tarfile.open(path, "r:gz", encoding="utf-8") as tar:
        return {entry.name: (entry.mode, hash_of(tar.extractfile(entry)) if entry.isfile() else None) for entry in tar}


def hashes_in_folder(folder):
    found = {}
    for path in folder.rglob("*"):
        digest = None
        if path.is_file():
            with path.open("rb") as file:
                digest = hash_of(file)
        found[os.path.relpath(path, folder)] = (path.stat().st_mode & 0o7777, digest)
    return found


@pytest.fixture
def folder(tmp_path):
    """Give a folder that is deleted after the test, as pytest would keep it."""
    (tmp_path / "work").mkdir()
    yield tmp_path / "work"
    shutil.rmtree(tmp_path / "work")


@pytest.mark.parametrize(("requirement", "machine"), WHEELS)
def test_a_real_wheel_gives_the_files_that_uv_installs(folder, monkeypatch, record_property, requirement, machine):
    path = download(requirement, machine, folder)
    record_property("wheel", f"{path.name} {path.stat().st_size}")
    # From a URL, because uv adds a file with a timestamp to a wheel that it takes from the disk.
    with serving(lambda handler: handler.reply(200, path.read_bytes())) as address:
        url = f"http://{address}/{path.name}"
        install_with_uv(url, machine, folder / "uv" / wheel.PREFIX)

    monkeypatch.setattr(wheel, "SHEBANG", f"#!{sys.executable}\n")
    with path.open("rb") as source, (folder / "layer").open("wb") as target:
        write_layer(wheel.installed_files(source, path.name, f"3.{sys.version_info.minor}", url), target)
    assert hashes_in_layer(folder / "layer") == hashes_in_folder(folder / "uv")
