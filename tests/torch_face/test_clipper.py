"""`Clipper` and `inspect`: the shared cases, the faults, names and layouts."""

import io
import math
from collections import OrderedDict

import pytest
import suite
import torch
from faults import TOLERANCE, each_range_fault
from torch import nn
from training import assert_same, parameter

from gradclip import AGC, AdaGC, GlobalNorm, TensorNorm, Value
from gradclip.torch import Clipper, attach, inspect


class ByHand:
    unit_axis = 0

    def __init__(self, rules, weights, **options):
        self.params = {name: nn.Parameter(torch.from_numpy(w)) for name, w in weights.items()}
        self.rules, self.options = rules, options
        self.saver = self.make()

    def make(self):
        self.clipper = Clipper(self.params.items(), self.rules, **self.options)
        return self.clipper

    def run(self):
        self.clipper.clip()

    def step(self, grads):
        for name, param in self.params.items():
            param.grad = torch.from_numpy(grads[name])
        self.run()
        applied = {n: 0 * p.detach() if p.grad is None else p.grad for n, p in self.params.items()}
        return applied, self.clipper.report

    def resume(self):
        file = io.BytesIO()
        torch.save(self.saver.state_dict(), file)
        self.saver = self.make()
        self.saver.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


class Attached(ByHand):
    def make(self):
        optimizer = torch.optim.SGD(self.params.items(), lr=0)
        self.clipper = attach(optimizer, self.rules, **self.options)
        return optimizer

    def run(self):
        self.saver.step()
        if self.clipper.report.skipped:  # the gradients stay, and none was applied
            self.saver.zero_grad()


def with_grads(model, value=2.0):
    for param in model.parameters():
        param.grad = torch.full_like(param, value)
    return model


def two_layers():
    return with_grads(nn.Sequential(OrderedDict(body=nn.Linear(1, 1), head=nn.Linear(1, 1))))


def clipped(report):
    return [name for name, factor in report.factors.items() if factor < 1]


@suite.each_case
@pytest.mark.parametrize("driver", [ByHand, Attached])
def test_shared_cases(case, driver):
    suite.check(case, driver, rtol=1e-6)


@each_range_fault
def test_range_and_rounding(fault):
    dtype = getattr(torch, fault.dtype)
    weight = parameter(*[0] * len(fault.grad), grad=fault.grad, dtype=dtype)
    report = Clipper(weight, GlobalNorm(fault.limit, p=fault.p)).clip()
    wanted = torch.tensor(fault.clipped, dtype=dtype)
    torch.testing.assert_close(weight.grad, wanted, rtol=TOLERANCE[fault.dtype], atol=0)
    assert report.norm == pytest.approx(fault.norm, rel=1e-6, abs=0)


def test_a_thousand_bfloat16_tensors():
    params = [parameter(0, 0, grad=[3, 4], dtype=torch.bfloat16) for _ in range(1000)]
    Clipper(params, GlobalNorm(1)).clip()
    norm = torch.cat([p.grad for p in params]).double().norm()
    assert norm == pytest.approx(1, rel=torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize("rule", [GlobalNorm(1), TensorNorm(1, p=1), Value(2), AGC(0.1)], ids=repr)
@pytest.mark.parametrize(
    "form", ["repeated rows", "expanded", "conjugate", "transposed", "strided", "shared"]
)
def test_every_form_gives_the_dense_answer(rule, form):
    values = torch.tensor([[3.0, -4.0], [0.5, 12.0]])
    grad = {
        "repeated rows": lambda: torch.sparse_coo_tensor(
            [[1] * 100], values[:1].repeat(100, 1), (2, 2), check_invariants=True
        ),
        "expanded": lambda: values[0].expand(2, 2),
        "conjugate": lambda: torch.complex(values, -values.T).conj(),
        "transposed": lambda: values.T,
        "strided": lambda: values.repeat(2, 2)[::2, 1::2],
        "shared": lambda: values,
    }[form]()
    odd, plain = (
        [nn.Parameter(torch.ones(2, 2, dtype=grad.dtype) * n) for n in (1, 2)] for _ in "ab"
    )
    odd[0].grad = grad
    odd[1].grad = grad.view(2, 2) if form == "shared" else torch.ones_like(odd[1])
    for param, other in zip(plain, odd, strict=True):
        param.grad = torch.zeros_like(param) + other.grad
    found, wanted = Clipper(odd, rule).clip(), Clipper(plain, rule).clip()
    assert found.clipped and found.norms == pytest.approx(wanted.norms)
    assert odd[0].grad.layout == grad.layout
    torch.testing.assert_close([p.grad.to_dense() for p in odd], [p.grad for p in plain])


def test_a_parameter_listed_twice_counts_once():
    weight = parameter(0, 0, grad=[3, 4])
    assert Clipper([weight, weight], GlobalNorm(2.5)).clip().norms == {"0": 5}
    assert weight.grad.tolist() == [1.5, 2]


def test_gradients_within_the_limit_are_not_written():
    weight = parameter(0, 0, grad=[0.3, 0.4])
    version = weight.grad._version
    report = Clipper(weight, [GlobalNorm(1), Value(1), TensorNorm(1), AGC(1, floor=1)]).clip()
    assert (report.clipped, weight.grad._version) == (False, version)


@pytest.mark.parametrize("rule", [GlobalNorm(1, p=math.inf), Value(1), AGC(), AdaGC()], ids=repr)
def test_nothing_to_clip(rule):
    assert Clipper(nn.Linear(1, 1), rule).clip().norms == {}
    assert Clipper(nn.ReLU(), rule).clip().norm == 0
    assert Clipper(parameter(grad=[]), rule).clip().norms == {"0": 0}


def test_a_frozen_parameter_is_not_counted():
    trainable, frozen = parameter(0, grad=[0.5]), parameter(0, grad=[100]).requires_grad_(False)
    clipper = Clipper([trainable, frozen], GlobalNorm(1))
    assert (clipper.clip().norms, trainable.grad, frozen.grad) == ({"0": 0.5}, 0.5, 100)
    frozen.requires_grad_(True)
    assert clipper.clip().clipped


def test_mistaken_parameters_warn():
    with pytest.warns(UserWarning, match="spent generator"):
        Clipper(iter([]), GlobalNorm(1))
    with pytest.warns(UserWarning, match="look like gradients"):
        Clipper([torch.ones(2)], GlobalNorm(1)).clip()
    with pytest.raises(TypeError, match=r"use attach\(optimizer, rules\)"):
        Clipper(torch.optim.SGD([parameter(0)]), GlobalNorm(1))


def test_a_skip_by_hand_makes_a_forgotten_check_harmless():
    model = two_layers()
    optimizer, before = torch.optim.AdamW(model.parameters()), model.body.weight.item()
    model.head.bias.grad[0] = math.inf
    with pytest.warns(RuntimeWarning, match="'head.bias'"):
        assert Clipper(model, Value(1)).clip().skipped
    optimizer.step()
    assert (model.body.weight.item(), len(optimizer.state)) == (before, 0)


@pytest.mark.parametrize(
    "params",
    [
        lambda model: model,
        lambda model: model.named_parameters(),
        lambda model: dict(model.named_parameters()),
        lambda model: [
            {"params": layer.named_parameters(n)} for n, layer in model.named_children()
        ],
        lambda model: torch.optim.SGD(model.named_parameters()).param_groups,
        lambda model: nn.DataParallel(model),
        lambda model: torch.compile(model, backend="eager"),
        lambda model: torch.compile(model, backend="eager").named_parameters(),
    ],
)
@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")
def test_names_are_paths_without_wrappers(params):
    report = Clipper(params(two_layers()), TensorNorm(1, only="head.*")).clip()
    assert list(report.norms) == ["body.weight", "body.bias", "head.weight", "head.bias"]
    assert clipped(report) == ["head.weight", "head.bias"]


def test_modules_and_parameters_select():
    model = two_layers()
    rule = TensorNorm(1, only=[model.head, model.body.bias], exclude=model.head.weight)
    assert clipped(Clipper(model, rule).clip()) == ["body.bias", "head.bias"]
    rule = TensorNorm(1, only=with_grads(model).head.parameters())
    assert clipped(Clipper(model.parameters(), rule).clip()) == ["2", "3"]


def test_a_tied_parameter_answers_to_each_name():
    model = two_layers()
    model.head.weight = model.body.weight
    report = Clipper(model, TensorNorm(1, only="head.weight")).clip()
    assert report.factors == {"body.weight": 0.5, "body.bias": 1, "head.bias": 1}


def test_a_selected_parameter_that_is_replaced_is_reported():
    model = two_layers()
    clipper = Clipper(model, GlobalNorm(1, only=model.head.weight))
    model.load_state_dict(model.state_dict(), assign=True)
    with pytest.warns(UserWarning, match="only=<Parameter> is not among the parameters"):
        clipper.clip()


def test_a_pattern_is_checked_when_the_clipper_is_made():
    with pytest.raises(ValueError, match=r"only='haed.\*' matches no .* are: 'head."):
        Clipper(two_layers(), GlobalNorm(1, only="haed.*"))


def test_a_module_may_change_during_the_run():
    model = nn.Sequential(nn.LazyLinear(2, bias=False))
    clipper = Clipper(model, AGC(1e-6))
    model(torch.ones(3)).sum().backward()
    assert clipped(clipper.clip()) == ["0.weight"]
    torch.testing.assert_close(model[0].weight.grad.norm(dim=1), 1e-6 * model[0].weight.norm(dim=1))
    model.append(with_grads(nn.Linear(2, 1, bias=False)))
    assert list(clipper.clip().norms) == ["0.weight", "1.weight"]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(3, 4), (5, 3)),
        (lambda: nn.Conv1d(4, 6, 3, groups=2), (5, 4, 7)),
        (lambda: nn.Conv3d(2, 3, 2), (5, 2, 3, 3, 3)),
        (lambda: nn.ConvTranspose2d(2, 5, 2), (5, 2, 3, 3)),
        (lambda: nn.ConvTranspose1d(4, 6, 2, groups=2), (5, 4, 3)),
        (
            lambda: nn.utils.parametrize.register_parametrization(
                nn.ConvTranspose1d(2, 3, 2), "weight", nn.Identity()
            ),
            (5, 2, 3),
        ),
    ],
)
def test_agc_takes_as_a_unit_the_weights_that_feed_one_output(layer, shape):
    torch.manual_seed(0)
    layer = layer()
    weight = next(p for p in layer.parameters() if p.ndim > 1)
    outputs = layer(torch.randn(shape)).transpose(0, 1)
    feeds = [torch.autograd.grad(x.sum(), weight, retain_graph=True)[0] != 0 for x in outputs]
    weight.grad = torch.randn_like(weight)
    Clipper(layer, AGC(1e-3)).clip()
    for unit in feeds:
        torch.testing.assert_close(weight.grad[unit].norm() * 1e3, weight[unit].norm())


def test_inspect_changes_nothing_and_marks_what_is_missing():
    model = two_layers().to(torch.bfloat16)
    nn.init.constant_(model.body.weight, 4)
    model.body.bias.grad = None
    model.head.weight.requires_grad_(False)
    model.head.bias.grad[0] = math.inf
    found = inspect(model)
    assert found["body.weight"] is model.body.weight.grad and found["body.bias"] is None
    assert [" ".join(line.split()) for line in str(found).splitlines()[2:6]] == [
        "body.weight (1, 1) bfloat16 2 100.0% 2 0.5 0",
        "body.bias (1,) bfloat16 missing",
        "head.weight (1, 1) bfloat16 frozen",
        "head.bias (1,) bfloat16 inf inf inf 1",
    ]
    assert_same(model.body.weight.grad, torch.full((1, 1), 2, dtype=torch.bfloat16))


def test_inspect_takes_optimizers_gradients_and_sparse_ones():
    layer = nn.Embedding(3, 1, sparse=True)
    layer(torch.tensor([1] * 100)).sum().backward()
    grad = layer.weight.grad
    assert list(inspect(torch.optim.SGD(layer.named_parameters()))) == ["weight"]
    assert dict(inspect([None, grad])) == {"0": None, "1": grad}
    assert str(inspect({"w": grad})).splitlines()[-1].split() == ["total", "100", "100", "0"]
    assert not grad.is_coalesced()


def test_inspect_knows_tied_and_wrapped_names_and_activations():
    model = two_layers()
    model.head.weight = model.body.weight
    assert inspect(model)["head.weight"] is model.body.weight.grad and len(inspect(model)) == 3
    hidden = model.body(torch.ones(1))
    hidden.retain_grad()
    hidden.backward()
    assert inspect({"_orig_mod.hidden": hidden})["hidden"] is hidden.grad
