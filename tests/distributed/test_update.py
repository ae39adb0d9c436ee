"""`UpdateNorm` across ranks."""

import pytest
import torch
import torch.distributed as dist
from parallel import assert_as_alone, collectives, fresh, layouts, sharded, square, train, whole
from test_split import Stage, assert_every_rule_works
from torch.distributed.fsdp import fully_shard

from gradclip import UpdateNorm
from gradclip.torch import attach

RULES = [
    "[GlobalNorm(2.0), UpdateNorm(0.035)]",
    "[GlobalNorm(2.0), UpdateNorm(floor=3.0, only=['head.*', 'up.weight'])]",
]


@layouts("zero", "fsdp1 flat", "fsdp1 beside plain", "fsdp2 beside plain", "fsdp2 hybrid")
def test_every_layout_gives_the_weights_of_one_process(layout):
    for rules, engine in zip(RULES, ["foreach", "auto"], strict=True):
        found = train(layout, rules, engine)
        assert any(report["update/clipped"] for report in found[1])
        assert_as_alone(found, rules)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("engine", ["auto", "foreach"])
def test_a_pipeline(engine):
    assert_every_rule_works(Stage(dist.group.WORLD), dist.group.WORLD, engine, RULES)


@pytest.mark.ranks(4)
def test_a_pipeline_of_sharded_stages():
    group, stage = square().get_group("outer"), Stage(square().get_group("outer"))
    fully_shard(stage, mesh=square()["inner"])
    stage.share = square().get_local_rank("inner"), 2
    assert_every_rule_works(stage, group, "auto", RULES)


@layouts("fsdp2 beside plain")
def test_it_takes_one_more_collective(layout):
    setup = fresh(layout)
    attach(optimizer := setup.make_optimizer(), UpdateNorm())
    setup.backward(0)
    with collectives() as sent:
        optimizer.step()
    assert len(sent) == 2


@pytest.mark.ranks(2)
def test_inf_on_one_rank_is_undone_on_all():
    param = sharded([1.0, 1e30])
    attach(optimizer := torch.optim.SGD([param], lr=1e30), UpdateNorm())
    with pytest.warns(RuntimeWarning, match="gradclip undid"):
        optimizer.step()
    assert whole(param).tolist() == [1, 1]
