"""Mixes two images, on the CPU or with a CUDA kernel."""

import torch  # noqa: F401  (it loads the libraries that the extension links to)

from blend._native import blend

__all__ = ["blend"]
