"""What a face hands to the core: the gradients of one step, and the operations on them.

Tensors are known by position. A missing gradient keeps its position, has norm 0, and is passed
over by every write. A *vector* has one entry for each position; scalars and vectors are those of
the namespace in use (Python floats and float64 NumPy arrays on the host).
"""

from collections.abc import Sequence
from typing import Any

from gradclip._rules.namespace import Array, Namespace

Units = tuple[int | None, int]
"""(axis, count): how a tensor divides into the units that AGC limits one by one.

Each index along `axis` is a unit, and `None` makes the whole tensor one. A `count` above 1 divides
it further. The core only carries that from a face to its own backend, which reads it in one way:

- `Functional` (JAX, TensorFlow, Keras): the outputs lie along `count` axes from `axis` on, as in
  attention and depthwise kernels, and each index into those axes together is a unit.
- Every other: `count` is the groups of a transposed convolution, whose `axis` is 1. Axis 0 is first
  cut into that many equal blocks, each with units of its own, listed block by block.
"""


class Backend:
    """Everything that the core, a drop-in or an applier may ask of the gradients.

    A backend supplies the operations that raise here. The others have defaults.
    """

    __slots__ = ()

    xp: Namespace
    """The namespace that this backend's scalars and vectors belong to."""

    def measure(self, orders: Sequence[float]) -> Sequence[tuple[Array, Array, Array]]:
        """Return `(each, total, multiplier)` for each p in `orders`, reduced across ranks.

        The true norms are `each` and `total` times `multiplier`. That is 1 unless the total would
        overflow, and then a power of two that keeps it finite. So an entry of `each` is NaN or inf
        only if that tensor holds one. A write may keep the norms it saw to answer the next call.
        """
        raise NotImplementedError

    def total(self, order: float) -> tuple[Array, Array]:
        """The `(total, multiplier)` of `measure`, which a backend may find more cheaply alone."""
        return self.measure([order])[0][1:]

    def scale(self, first: Array, second: Array) -> None:
        """Multiply by `first` and then `second`, each a scalar or a vector, and round once.

        `second` is 1 unless the product would underflow. A factor of 1 keeps a tensor's bits.
        """
        raise NotImplementedError

    def clamp(
        self, low: Array, high: Array, selected: Sequence[bool] | None, *, measure: bool = True
    ) -> Array:
        """Clamp the selected tensors (`None`: all), and say whether an element changed here.

        `measure=False` promises that neither that answer nor the new norms will be used.
        """
        raise NotImplementedError

    def zero_nonfinite(self) -> None:
        """Set every NaN and infinite element to 0."""
        raise NotImplementedError

    def measure_units(self, units: Sequence[Units | None]) -> tuple[Array, Array, Array]:
        """Return `(of gradients, of weights, multiplier)`: the 2-norm of every unit, end to end.

        Tensors whose entry is `None`, and missing gradients, are left out, as are units of which
        this rank holds no part. `multiplier` is as in `measure`, for the gradients alone.
        """
        raise NotImplementedError

    def scale_units(self, units: Sequence[Units | None], first: Array, second: Array) -> None:
        """As `scale`, with factors laid out as `measure_units` returns its norms."""
        raise NotImplementedError

    def anywhere(self, changed: Array) -> Array:
        """Whether a write changed an element on any rank, given whether it did on this one."""
        return changed

    def read(self, orders: Sequence[float]) -> Sequence[tuple[Array, Array, Array]] | None:
        """`measure` in the host's numbers, where a device has a shorter way to hand them over."""
        return None

    def shrink(self, limit: float, total: Array, multiplier: Array, *, gated: bool = False) -> bool:
        """Scale to `limit` and say so, if the write can find the factor by itself.

        A NaN `total` spreads, and inf gives zeros. With `gated`, neither writes anything.
        """
        return False

    def share_factors(self, marks: Sequence[int]) -> None:
        """Promise that `scale` gets equal factors where marks are equal, and 1 where one is 0."""

    def device_norm(self, total: Array, multiplier: Array) -> Array:
        """What one of PyTorch's drop-ins returns, where `xp` is not eager."""
        raise NotImplementedError

    def can_fold(self) -> bool:
        """Whether a fused optimizer would apply one factor as exactly as `scale`, and sooner."""
        return False

    @property
    def factor_dtype(self) -> Any:
        """The dtype in which one factor for all spares `scale` a conversion."""
        return self.xp.dtype

    @property
    def wide(self) -> bool:
        """Whether any gradient is in double precision. Only PyTorch's drop-ins ask."""
        raise NotImplementedError
