import builtins
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from oomguard._memory.errors import classify, cuda_style_error, is_oom

SAMPLES = json.loads(Path(__file__).with_name("errors.json").read_text())["errors"]
MIB = 2**20


def rebuild(sample):
    module, _, name = sample["type"].rpartition(".")
    if name == "OutOfMemoryError":
        return torch.OutOfMemoryError(sample["message"])
    if module == "builtins":
        return getattr(builtins, name)(sample["message"])
    base = {"_ArrayMemoryError": MemoryError, "OutOfResources": Exception}.get(name, RuntimeError)
    return type(name, (base,), {})(sample["message"])


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample["message"][:40])
def test_texts_seen_in_the_wild(sample):
    error = rebuild(sample)
    oom = classify(error)
    assert is_oom(error) == (sample["oom"] is True)
    if sample["oom"] is False:
        assert oom is None
    else:
        assert (oom.certain, oom.on_host) == (sample["oom"] is True, sample["where"] == "host")


@pytest.mark.parametrize(
    "text",
    [
        "cuda runtime error (2) : out of memory at /pytorch/aten/src/THC/THCStorage.cu:58",
        "HIP out of memory. Tried to allocate 2.00 GiB (GPU 1; 15.98 GiB total capacity)",
        "Triton Error [HIP]: out of memory",
        "CUDA failure: CUDA_ERROR_OUT_OF_MEMORY",
        "NPU out of memory. Tried to allocate 20.00 MiB",
        "MPS backend out of memory (MPS allocated: 1.00 GiB, other allocations: 2.00 KiB, max allowed: 1.20 GiB).",
        "CUDA error: CUSPARSE_STATUS_ALLOC_FAILED when calling `cusparseCreate(handle)`",
        "The following operation failed in the TorchScript interpreter.\nRuntimeError: CUDA out of memory.",
    ],
)
def test_other_wordings(text):
    assert is_oom(RuntimeError(text))


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("more than one element of the written-to tensor refers to a single memory location"),
        RuntimeError("Lower the batch size if you run out of memory"),
        ValueError("unknown log line: CUDA out of memory"),
        KeyError("memory"),
        KeyboardInterrupt("CUDA out of memory"),
    ],
    ids=repr,
)
def test_mentioning_memory_is_not_enough(error):
    assert classify(error) is None
    assert not is_oom(error)


def test_real_failures_of_the_host():
    for allocate in (lambda: torch.empty(2**58, dtype=torch.uint8), lambda: np.empty(2**58, dtype=np.uint8)):
        with pytest.raises((RuntimeError, MemoryError)) as caught:
            allocate()
        oom = classify(caught.value)
        assert (oom.certain, oom.on_host, oom.requested) == (True, True, 2**58)


def test_a_cause_counts_and_a_context_does_not():
    oom = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB.")
    caused, inner, unrelated = ValueError("step failed"), RuntimeError("compile failed"), NameError("typo")
    caused.__cause__, inner.inner_exception, unrelated.__context__ = oom, oom, oom
    assert classify(caused).requested == classify(inner).requested == 2 * MIB
    assert not is_oom(unrelated)


def test_a_fatal_error_is_not_retried_for_its_cause():
    fatal = RuntimeError("CUDA error: an illegal memory access was encountered")
    fatal.__cause__ = torch.OutOfMemoryError("CUDA out of memory.")
    assert classify(fatal) is None


def test_a_loop_of_causes_ends():
    first, second = RuntimeError("a"), RuntimeError("b")
    first.__cause__, second.__cause__ = second, first
    assert not is_oom(first)


def test_a_final_error_is_an_oom_that_is_never_retried():
    class GaveUp(torch.OutOfMemoryError):
        final = True

    error, wrapper = GaveUp("nothing fits"), RuntimeError("in a hook")
    error.__cause__, wrapper.__cause__ = torch.OutOfMemoryError("CUDA out of memory."), error
    assert is_oom(error) and is_oom(wrapper)
    assert classify(error) is None and classify(wrapper) is None


@pytest.mark.parametrize(
    ("text", "requested", "fragmented"),
    [
        ("Tried to allocate 256.00 MiB. ... and 640.10 MiB is reserved by PyTorch but unallocated", 256 * MIB, True),
        ("Tried to allocate 1.50 GiB. ... and 455.12 MiB is reserved by PyTorch but unallocated", 1536 * MIB, False),
        ("Tried to allocate 20.00 MiB (9.00 GiB already allocated; 10.00 GiB reserved in total", 20 * MIB, True),
        ("Tried to allocate 2.00 GiB (9.00 GiB already allocated; 10.00 GiB reserved in total", 2048 * MIB, False),
        ("Tried to allocate 256.00 MB on private pool", 256 * MIB, False),
        ("Requested               : 512.00 MiB", 512 * MIB, False),
        ("Tried to allocate 512 bytes.", 512, False),
        ("Allocation on device", None, False),
    ],
)
def test_sizes_are_read(text, requested, fragmented):
    oom = classify(torch.OutOfMemoryError(text))
    assert (oom.requested, oom.fragmented) == (requested, fragmented)


def test_our_own_errors_read_like_the_allocators():
    oom = classify(RuntimeError(str(cuda_style_error(3 * MIB, 8 * MIB, 6 * MIB, "Test."))))
    assert (oom.certain, oom.requested, oom.fragmented) == (True, 3 * MIB, False)
