import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def frozen_libraries():
    """An OOM can make the guard pass over all objects, most of which are the libraries' own."""
    gc.freeze()
