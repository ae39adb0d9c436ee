import os
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))
os.environ["TORCHDYNAMO_DISABLE"] = "1"  # torchao would compile each optimizer, for a minute

import pytest
import torch
import torch.distributed as dist

torch.set_num_threads(1)

with warnings.catch_warnings():  # what these libraries say of torch as they load
    warnings.simplefilter("ignore")
    from drivers import NEED_A_GROUP


@pytest.fixture(autouse=True)
def _group_of_one(request, monkeypatch):
    needed = "name" in request.fixturenames and request.getfixturevalue("name") in NEED_A_GROUP
    if needed:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    if needed:
        dist.destroy_process_group()
