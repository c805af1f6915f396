"""These tests use the real allocator. OOMGUARD_TEST_DEVICE=cpu runs the same bodies on the simulator."""

import gc
import os

import pytest
import torch


@pytest.fixture
def where():
    name = os.environ.get("OOMGUARD_TEST_DEVICE", "cuda")
    if (name == "cuda") != torch.cuda.is_available():
        pytest.skip("needs a CUDA device" if name == "cuda" else 'the simulator needs CUDA_VISIBLE_DEVICES=""')
    gc.collect()
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield torch.empty(0, device=name).device
