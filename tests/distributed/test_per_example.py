"""PerExample under DDP, and what it refuses."""

import copy

import pytest
import torch
import torch.distributed as dist
from per_example.looping import assert_gradients, clipped, each_gradient
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

from gradclip.torch import PerExample

pytestmark = pytest.mark.ranks(2)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.extra, self.side = (nn.Linear(4, 4) for _ in range(4))

    def forward(self, x, extra=True):
        hidden = self.body(x).tanh()
        return self.head(self.extra(hidden) if extra else hidden), self.side(hidden)


def losses_of(outputs, side=True):
    return (outputs[0] + outputs[1] if side else outputs[0]).square().sum(1)


@pytest.mark.parametrize("sizes", [(3, 3), (1, 4), (0, 2)], ids=str)
@pytest.mark.parametrize("unused", [False, True])
def test_ddp_averages_the_ranks_clipped_sums(unused, sizes):
    """With `unused`, one rank leaves a layer out, and no rank's loss uses one of the outputs."""
    alone = Model()
    model = DistributedDataParallel(copy.deepcopy(alone), find_unused_parameters=unused)
    per_example, rank = PerExample(model, 0.5, reduction="sum"), dist.get_rank()
    for _ in range(2):
        batches = [[torch.randn(size, 4) for size in sizes] for _ in range(2)]
        extra = [not unused, True]
        model.zero_grad()
        with model.no_sync():
            per_example.backward(losses_of(model(batches[0][rank], extra[rank]), not unused))
        per_example.backward(losses_of(model(batches[1][rank], extra[rank]), not unused))
        losses = [losses_of(alone(b[r], extra[r]), not unused) for b in batches for r in (0, 1)]
        sums = clipped(each_gradient(list(alone.parameters()), torch.cat(losses)), 0.5)[2]
        assert_gradients(model.parameters(), [total / 2 for total in sums])


def test_a_static_graph_is_refused():
    model = DistributedDataParallel(Model(), static_graph=True)
    with pytest.raises(RuntimeError, match="static_graph"):
        PerExample(model, 1.0).backward(losses_of(model(torch.randn(3, 4))))


def test_fsdp_is_refused():
    model = Model()
    early = PerExample(model, 1.0)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match="FSDP"):
        PerExample(model, 1.0)
    with pytest.raises(ValueError, match="FSDP"):
        early.backward(losses_of(model(torch.randn(3, 4))))
    with pytest.raises(ValueError, match="FSDP"):
        PerExample(FullyShardedDataParallel(Model(), device_id=torch.device("cpu")), 1.0)
