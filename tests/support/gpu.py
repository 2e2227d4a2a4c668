"""The device of the tests that compare a GPU with a CPU."""

import os

import pytest
import torch

# `speed/gpu_check.py --tiny` sets this to cpu, to check the tests themselves.
GPU_DEVICE = os.environ.get("DETINFUSE_TEST_GPU", "cuda")
skip_without_gpu = pytest.mark.skipif(GPU_DEVICE == "cuda" and not torch.cuda.is_available(), reason="there is no GPU")
