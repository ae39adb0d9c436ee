"""Training under each layout gives the weights, Reports and history of one process."""

import math

import pytest
import torch
import torch.distributed as dist
from parallel import (
    RULES,
    assert_as_alone,
    assert_same_everywhere,
    collectives,
    fields,
    fresh,
    layouts,
    local,
    train,
)

from gradclip.torch import Clipper, attach, clip_grad_norm_, clip_grad_value_


@layouts()
def test_every_rule_gives_the_weights_of_one_process(layout):
    for rules in RULES:
        assert_as_alone(train(layout, rules), rules)


@layouts("fsdp1 flat", "fsdp1 hybrid", "fsdp2 beside plain", "two meshes")
def test_so_does_the_engine_for_devices(layout):
    for rules in RULES[1:5] + RULES[7:]:
        assert_as_alone(train(layout, rules, "foreach"), rules)


def train_with(layout, clip):
    setup = fresh(layout)
    optimizer, norms = setup.make_optimizer(), []
    for step in range(2):
        setup.backward(step)
        norms.append(clip(setup.model.parameters()))
        optimizer.step()
        optimizer.zero_grad()
    return setup.weights(), norms


def torch_clips(params):
    params = list(params)
    norms = [torch.nn.utils.get_total_norm([p.grad for p in params])]
    for param in params:
        param.grad *= 0.5 / norms[0]
    norms.append(torch.nn.utils.get_total_norm([p.grad for p in params], math.inf))
    for param in params:
        param.grad *= 0.1 / norms[1]
    torch.nn.utils.clip_grad_value_(params, 0.01)
    return norms


def our_clips(params):
    params = list(params)
    norms = [clip_grad_norm_(params, 0.5), clip_grad_norm_(params, 0.1, "inf")]
    clip_grad_value_(params, 0.01)
    assert [type(norm) for norm in norms] == [torch.Tensor] * 2
    return norms


@layouts()
def test_the_drop_ins_give_the_weights_of_one_process(layout):
    found = train_with(layout, our_clips)
    torch.testing.assert_close(found, train_with(None, torch_clips), rtol=1e-9, atol=1e-12)
    assert_same_everywhere([norm.item() for norms in found[1] for norm in norms])


EXPECTED = {"ddp": 0, "zero": 0, "fsdp1 no shard": 0, "two meshes": 2, "sequence parallel": 2}


@layouts()
def test_norm_rules_take_one_collective_on_a_mesh_and_none_under_ddp(layout):
    setup = fresh(layout)
    rules = "[TensorNorm(1.0), AdaGC(), ZClip(), AutoClip(), SkipSpikes(), GlobalNorm(0.1)]"
    clips = [
        Clipper(setup.model, rules).clip,
        Clipper(setup.model, "[GlobalNorm(0.1, p=inf), GlobalNorm(0.1, p=1)]").clip,
        lambda: clip_grad_norm_(setup.model.parameters(), 0.1),
        lambda: clip_grad_norm_(setup.model.parameters(), 0.1, math.inf),
    ]
    for clip in clips:
        setup.model.zero_grad()
        setup.backward(0)
        with collectives() as sent:
            clip()
        assert len(sent) == EXPECTED.get(layout, 1)


@layouts("fsdp1 flat", "fsdp1 hybrid", "fsdp2 hybrid", "tensor parallel", "two meshes")
def test_nan_on_one_rank_skips_the_step_on_all(layout):
    """The last rank is a replica that is not counted, wherever there is one."""
    setup = fresh(layout)
    optimizer, before = setup.make_optimizer(torch.optim.AdamW), setup.weights()
    clipper = attach(optimizer, "[Value(0.1), AdaGC()]", model=setup.model)
    blank = clipper.state_dict()["history"]
    setup.backward(0)
    if dist.get_rank() == dist.get_world_size() - 1:
        grads = [local(p.grad) for p in setup.model.parameters() if p.grad is not None]
        next(grad for grad in grads if grad.numel()).view(-1)[0] = math.nan
    with pytest.warns(RuntimeWarning, match="NaN or inf in the gradient of '[a-z.]+'. gradclip"):
        optimizer.step()
    assert clipper.report.skipped
    assert_same_everywhere(fields(clipper.report))
    assert not optimizer.state and clipper.state_dict()["history"] == blank
    torch.testing.assert_close(setup.weights(), before, rtol=0, atol=0)

    optimizer.zero_grad()
    setup.backward(1)
    optimizer.step()
    assert clipper.report.clipped
    assert all(weight.isfinite().all() for weight in setup.weights().values())
