"""Per-example clipping, read off the autograd graph. docs/per-example.md says what is promised.

A tensor is *owned* if each of its rows gets its gradient from one example, and *shared* otherwise,
as a weight is. A *use* is an operation with a shared input. Its saved inputs and the gradient of
its output give every example's gradient as a *term*, which is seldom multiplied out.

graph      the nodes between losses and parameters    owners     the check of whose each row is
plan       the uses, the refusals, when to recheck    layers     a use's term, by its operation
terms      their norms and weighted sums              general    any other use, example by example
gradients  one backward pass over all of these        clipping   PerExample
"""
