"""The reference: one backward pass for each example. It shares no code with the package."""

import math
import warnings

import torch

from gradclip.torch import PerExample


def trained(model):
    return [param for param in model.parameters() if param.requires_grad]


def each_gradient(params, losses):
    """For each loss, its gradients in float64."""
    for loss in losses:
        grads = torch.autograd.grad(loss, params, retain_graph=True, materialize_grads=True)
        yield [grad.to_dense().double() for grad in grads]


def clipped(gradients, limit=None):
    """The norms, the limit (by default their median), and the sum of the clipped gradients."""
    gradients = list(gradients)
    norms = torch.stack([torch.cat([g.flatten() for g in each]).norm() for each in gradients])
    limit = limit or norms[norms.isfinite()].median().item() or 1.0
    sums = [torch.zeros_like(grad) for grad in gradients[0]]
    for norm, each in zip(norms.tolist(), gradients, strict=True):
        if math.isfinite(norm):
            for total, grad in zip(sums, each, strict=True):
                total += grad * (limit / norm if norm > limit else 1)
    return norms, limit, sums


def assert_gradients(params, sums, tolerance=1e-5):
    """Each to `tolerance` of its own size, or of a hundredth of them all if it is mere noise."""
    whole = torch.cat([total.flatten() for total in sums]).norm()
    for index, (param, total) in enumerate(zip(params, sums, strict=True)):
        grad = torch.zeros_like(total) if param.grad is None else param.grad.to_dense().double()
        error = (grad - total).norm()
        assert error <= tolerance * max(total.norm(), whole / 100), (index, error, total.norm())


def check(model, losses_of, *, slow=(), checks=None, tolerance=1e-5, calls=2):
    """Compare with the loop on several calls, since only the first checks the rows' owners.

    `slow` lists the parameters that the one notice names, or is None for any. `checks` is the
    number of calls that had to check the owners.
    """
    params, per_example, checked = trained(model), None, 0
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        for call in range(calls):
            torch.manual_seed(call)
            losses = losses_of()
            norms, limit, sums = clipped(
                each_gradient(params, losses), per_example and per_example._limit
            )
            per_example = per_example or PerExample(model, limit, reduction="sum")
            passes = []
            losses.register_hook(passes.append)
            model.zero_grad()
            examples = per_example.backward(losses)
            checked += len(passes) > 1
            torch.testing.assert_close(examples.norms.double(), norms, rtol=tolerance, atol=1e-12)
            assert_gradients(params, sums, tolerance)
    if slow is not None:
        assert len(notices) == bool(slow), [str(notice.message) for notice in notices]
        named = {
            n for n, _ in model.named_parameters() if slow and repr(n) in str(notices[0].message)
        }
        assert named == set(slow)
    assert checks is None or checked == checks
