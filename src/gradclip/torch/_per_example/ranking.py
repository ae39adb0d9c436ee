"""Each example's gradient norm alone, for `explain`. It leaves `.grad` and the graph alone."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gradclip.torch._names import Params
from gradclip.torch._per_example.clipping import Source
from gradclip.torch._per_example.gradients import Gradients, untouched
from gradclip.torch._per_example.graph import Edge, Graph, call, shape_of
from gradclip.torch._per_example.plan import make_plan


def example_norms(
    params: Params, outputs: Sequence[Tensor], grads: Sequence[Tensor] | None, batch: int
) -> Tensor:
    """The norms of the examples' shares in the gradient of `outputs`, whose `grads` default to 1.

    An output is a scalar loss, or has the examples along an axis of size `batch`. Raises a
    RuntimeError or a ValueError where the examples cannot be told apart.
    """
    grads = grads or [torch.ones_like(output) for output in outputs]
    seeds: dict[Edge, Tensor] = {}
    for output, grad in zip(outputs, grads, strict=True):
        edge: Edge = get_gradient_edge(output)[:2]
        seeds[edge] = seeds.get(edge, 0) + grad
    graph = Graph(list(seeds), Source(params).names())
    with untouched(graph, outputs[0].device):
        if batch > 1:
            seeds = _down_to_examples(graph, seeds, batch)
        graph = Graph(list(seeds), graph.names)
        if not graph.params:
            raise ValueError(f"No tensor between the loss and the parameters has {batch} examples.")
        plan = make_plan(graph, seeds, batch) if batch > 1 else None
        return Gradients(graph, seeds, plan, batch, keep=True).norms()


def _down_to_examples(graph: Graph, seeds: dict[Edge, Tensor], batch: int) -> dict[Edge, Tensor]:
    """Run backward through the reductions, to the first tensors with an axis of examples."""
    found: dict[Edge, Tensor] = {}
    for node in graph.nodes:
        grads = {nr: seeds.pop((n, nr)) for n, nr in list(seeds) if n is node}
        if not grads or node in graph.weights:
            continue
        if all(batch in grad.shape[:2] for grad in grads.values()):
            found |= {(node, nr): grad for nr, grad in grads.items()}
            continue
        results = call(node, grads)
        for slot, edge in graph.inputs[node].items():
            if results[slot] is not None:
                seeds[edge] = seeds.get(edge, 0) + results[slot].sum_to_size(shape_of(edge))
    return found
