"""Keeps PyTorch training alive when the GPU runs out of memory."""
