"""The gain of an activation, for Kaiming initialisation. It imports no framework."""

import difflib
import math
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from gradclip._rules import checks

_Function: TypeAlias = Callable[[np.ndarray], np.ndarray]

_LINEAR = ["linear", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))]
_FIXED = dict.fromkeys(_LINEAR, 1.0) | {
    "sigmoid": 1.0,
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 3 / 4,
}
_COMPUTED: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    "elu": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    "gelu": lambda x, _: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "mish": lambda x, _: x * np.tanh(np.logaddexp(0, x)),
    "silu": lambda x, _: x / (1 + np.exp(-x)),
    "softplus": lambda x, beta: np.logaddexp(0, beta * x) / beta,
}
_OTHER_NAMES = {"swish": "silu", "identity": "linear"}
_DEFAULT_A = {"leaky_relu": 0.01, "elu": 1.0, "softplus": 1.0}

TORCH_NAMES = frozenset([*_FIXED, "leaky_relu"])

_REACH = 16  # the normal density is below 1e-55 beyond it
_PANELS = 1024
_ROUNDS, _SPLITS = 30, 16  # enough to pin down 16 jumps or kinks to about 1e-10 each
_BESIDE_ZERO = 1e-8  # where sin(x) / x and its kin have a value
_NODES = np.linspace(0, 1, 5)
_BOOLE = np.array([7, 32, 12, 32, 7]) / 90
_SIMPSON = np.array([1, 0, 4, 0, 1]) / 6


def gain(nonlinearity: str | Callable[..., Any], a: float | None = None) -> float:
    """The factor in σ = gain / √fan that keeps a signal's size through this activation.

    torch's names have torch's values. "gelu", "silu", "mish", "elu", "softplus" and any elementwise
    function f get 1 / √E[f(x)²] for a standard normal x, by quadrature. `a` is the slope of
    "leaky_relu" (0.01), the alpha of "elu" (1) or the beta of "softplus" (1). He et al. 2015,
    "Delving Deep into Rectifiers".

    >>> round(gain("relu"), 4), round(gain("gelu"), 4), round(gain(lambda x: 4 * abs(x)), 4)
    (1.4142, 1.5335, 0.25)
    """
    if not isinstance(nonlinearity, str):
        _check_function(nonlinearity)
        _refuse_a(nonlinearity, a)
        return _by_quadrature(_on_arrays(nonlinearity), nonlinearity)
    if nonlinearity not in TORCH_NAMES and nonlinearity not in _COMPUTED:
        raise _unknown(nonlinearity)
    value = _checked_a(nonlinearity, a)
    if nonlinearity in _FIXED:
        return _FIXED[nonlinearity]
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + value**2))
    return _by_quadrature(lambda x: _COMPUTED[nonlinearity](x, value), nonlinearity)


def _check_function(function: Any) -> None:
    if isinstance(function, type):
        name = function.__name__
        raise TypeError(f"nonlinearity is the class {name}. Pass an instance: {name}().")
    if not callable(function):
        raise TypeError(
            f"nonlinearity must be a name such as 'relu', or a function, but got {function!r}."
        )


def _checked_a(name: str, a: Any) -> float:
    if name not in _DEFAULT_A:
        _refuse_a(name, a)
        return 0.0
    if a is None:
        return _DEFAULT_A[name]
    if name == "softplus":
        return checks.positive("a, the beta of softplus,", a)
    return checks.number("a", a, "a number between -1e100 and 1e100", lambda x: abs(x) <= 1e100)


def _refuse_a(nonlinearity: Any, a: Any) -> None:
    if a is not None and a != 0:  # 0 is what torch's initialisers pass when there is none
        raise ValueError(
            f"a={a!r} has no effect with nonlinearity={nonlinearity!r}. Leave it out: only "
            f"{', '.join(map(repr, _DEFAULT_A))} take it."
        )


def _unknown(name: str) -> ValueError:
    names = sorted([*TORCH_NAMES, *_COMPUTED])
    meant = _OTHER_NAMES.get(name.lower(), name.lower())
    nearest = "".join(f" Did you mean {x!r}?" for x in difflib.get_close_matches(meant, names, 1))
    return ValueError(
        f"Unsupported nonlinearity {name!r}.{nearest} Pass the function itself, or one of: "
        f"{', '.join(names)}."
    )


def _on_arrays(function: Callable[..., Any]) -> _Function:
    """`function` over NumPy arrays, whether it takes those, torch's tensors or single numbers."""
    ways: list[_Function] = [lambda x: _read(function(x.copy()))]
    if torch := sys.modules.get("torch"):  # a function that needs torch has already imported it
        ways.append(lambda x: _read(function(torch.tensor(x, device="cpu"))))
        # It may hold float32 parameters, which torch will not mix with float64.
        ways.append(lambda x: _read(function(torch.tensor(x, device="cpu").float())))
    ways.append(lambda x: _read([function(number) for number in x.tolist()]))

    probe, errors = np.linspace(-3, 3, 12), []
    for way in ways:
        try:
            with np.errstate(all="ignore"):
                whole, half = way(probe), way(probe[::2])
        except Exception as error:  # each framework has its own for the wrong kind of array
            errors.append(error)
            continue
        if whole.shape == () and np.array_equal(whole, half, equal_nan=True):
            continue  # a constant, which the last way reads
        shaped = (whole.shape, half.shape) == (probe.shape, probe[::2].shape)
        if not (shaped and np.allclose(whole[::2], half, rtol=1e-2, atol=0, equal_nan=True)):
            raise ValueError(
                f"nonlinearity={function!r} has no gain, because it is random or does not act on "
                "each element alone. Pass an activation that does, or 'linear'."
            )
        return way
    reasons = "; ".join(dict.fromkeys(f"{type(e).__name__}: {str(e)[:120]}" for e in errors))
    raise ValueError(
        f"nonlinearity={function!r} could not be applied to an array or to a number ({reasons}). "
        "Pass a real function of one argument."
    ) from next(iter(errors), None)


def _read(values: Any) -> np.ndarray:
    values = np.asarray(values.tolist() if hasattr(values, "detach") else values)
    return values.astype(float, casting="same_kind")


def _by_quadrature(function: _Function, shown: Any) -> float:
    with np.errstate(all="ignore"):
        root = _root_mean_square(function)
    if not math.isfinite(root):
        raise ValueError(
            f"nonlinearity={shown!r} has no gain: the function, or the mean of its square, is not "
            f"finite for normal inputs (tried from {-_REACH} to {_REACH}). Pass one that is."
        )
    if root < sys.float_info.min:
        raise ValueError(
            f"nonlinearity={shown!r} has no gain: it is zero for normal inputs, so no scale of "
            "the weights can pass a signal through it. Pass a function that is not."
        )
    return 1 / root


def _root_mean_square(function: _Function) -> float:
    """√E[f(x)²], or NaN if there is none. The panels with the most error are halved, in rounds."""

    def weighted(starts: np.ndarray, widths: np.ndarray) -> np.ndarray:
        x = starts[:, None] + widths[:, None] * _NODES
        x[x == 0] = _BESIDE_ZERO
        return np.abs(function(x.ravel())).reshape(x.shape) * np.exp(-x * x / 4)

    widths = np.full(_PANELS, 2 * _REACH / _PANELS)
    starts = np.cumsum(widths) - widths - _REACH
    values = weighted(starts, widths)
    largest = float(values.max())  # so that the squares stay in range
    if not 0 < largest < math.inf:
        return largest
    if max(values[0, 0], values[-1, -1]) > 1e-4 * largest:  # it outgrows the density
        return math.nan

    for rounds_left in range(_ROUNDS, -1, -1):
        squares = (values / largest) ** 2
        total = squares @ _BOOLE @ widths
        errors = np.abs(squares @ (_BOOLE - _SIMPSON)) * widths
        if not rounds_left or not errors.max() > 1e-12 * total:
            break
        kept, worst = np.split(np.argsort(errors), [-_SPLITS])
        halves = np.tile(widths[worst] / 2, 2)
        lefts = np.concatenate([starts[worst], starts[worst] + widths[worst] / 2])
        values = np.concatenate([values[kept], weighted(lefts, halves)])
        starts, widths = np.append(starts[kept], lefts), np.append(widths[kept], halves)
    settled = errors.max() < 1e-3 * total  # around a pole, halving never helps
    return largest * math.sqrt(total / math.sqrt(2 * math.pi)) if settled else math.nan
