import gc
import os
import sys
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parent))  # for harness.py and toy.py
torch.set_num_threads(1)
os.environ.update(
    GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo", OMP_NUM_THREADS="1"
)


@pytest.fixture(autouse=True)
def small_heap():
    """`patch` searches the heap for each optimizer. This hides what earlier tests imported."""
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or native modules report their frozen objects as leaks
