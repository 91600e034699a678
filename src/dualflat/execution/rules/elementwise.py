"""NumPy rules for JAX's elementwise primitives: arithmetic, logic, casts and special functions.

A function that takes an `equation` is a rule: it returns the function of NumPy operands that runs
that equation, or `None` to leave it to XLA. Most of the code is for corner cases in which NumPy or
SciPy would differ from XLA.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import numpy as np
import scipy
from jax.lax import RoundingMethod

from dualflat.execution.equations import NeedsCompiling
from dualflat.execution.primitives import Equation
from dualflat.execution.subnormals import flushed

Function = Callable[..., Any]


def _power(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return x ** y in the dtype of x."""
    result = np.power(x, y).astype(x.dtype, copy=False)
    if y.size and y.flat[0] == 0.5:  # NumPy may take the square root, which is NaN at −∞.
        return np.where((x == -np.inf) & (y == 0.5), np.inf, result)
    return result


def _logistic(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _log_gamma(x: np.ndarray) -> np.ndarray:
    """Return log |Γ(x)|. A small array uses `math.lgamma`, which saves importing SciPy."""
    if x.size <= 4096 and ((x > 0) & (x < 1e300)).all():
        return np.fromiter(map(math.lgamma, x.ravel().tolist()), x.dtype).reshape(x.shape)
    return np.where(np.isinf(x), np.inf, scipy.special.gammaln(x))


def _polygamma(order: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return the polygamma function, or hand the program to XLA if x is at a pole or infinite."""
    if (np.isinf(x) | (x <= 0) & (x == np.floor(x))).any():  # Versions of XLA differ at the poles.
        raise NeedsCompiling
    return flushed(scipy.special.polygamma(order, x).astype(x.dtype))


def _special(name: str) -> Function:
    """Wrap a function of `scipy.special`. It reports no underflow, so its result is flushed."""
    return lambda *operands: flushed(getattr(scipy.special, name)(*operands))


def _digamma(x: np.ndarray) -> np.ndarray:
    """Return the digamma function, which before JAX 0.11 is NaN at 0."""
    result = scipy.special.digamma(x)
    return np.where(x == 0, np.nan, result) if jax.__version_info__ < (0, 11) else result


def _incomplete_gamma(name: str) -> Function:
    """Wrap SciPy's incomplete gamma function of this name.

    A shape of 0 or ∞ is left to XLA, whose answer there depends on its method and its version.
    """

    def function(shape: np.ndarray, x: np.ndarray) -> np.ndarray:
        if ((shape == 0) | (shape == np.inf)).any():
            raise NeedsCompiling
        return _special(name)(shape, x)

    return function


# Operators are several times quicker than ufuncs on scalars.
_WITHOUT_PARAMETERS: dict[str, Function] = {
    "abs": operator.abs, "add": operator.add, "add_any": operator.add, "sub": operator.sub,
    "mul": operator.mul, "one_minus_square": lambda x: (1 - x) * (1 + x),
    "neg": operator.neg, "and": operator.and_, "or": operator.or_, "xor": operator.xor,
    "not": operator.invert, "eq": operator.eq, "ne": operator.ne, "lt": operator.lt,
    "le": operator.le, "gt": operator.gt, "ge": operator.ge, "max": np.maximum, "min": np.minimum,
    "sign": np.sign, "floor": np.floor, "ceil": np.ceil, "is_finite": np.isfinite,
    "nextafter": np.nextafter, "square": np.square, "sqrt": np.sqrt, "cbrt": np.cbrt,
    "exp": np.exp, "exp2": np.exp2, "expm1": np.expm1, "log": np.log, "log2": np.log2,
    "log1p": np.log1p, "sin": np.sin, "cos": np.cos, "tan": np.tan, "asin": np.arcsin,
    "acos": np.arccos, "atan": np.arctan, "atan2": np.arctan2, "sinh": np.sinh, "cosh": np.cosh,
    "tanh": np.tanh, "asinh": np.arcsinh, "acosh": np.arccosh, "atanh": np.arctanh,
    "pow": _power, "logistic": _logistic, "rsqrt": lambda x: 1 / np.sqrt(x),
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "lgamma": _log_gamma, "digamma": _digamma, "polygamma": _polygamma,
    "erf": _special("erf"), "erfc": _special("erfc"), "erf_inv": _special("erfinv"),
    "igamma": _incomplete_gamma("gammainc"), "igammac": _incomplete_gamma("gammaincc"),
    "bessel_i0e": _special("i0e"), "bessel_i1e": _special("i1e"),
    "regularized_incomplete_beta": _special("betainc"),
    "lt_to": lambda x, y: total_order(x) < total_order(y),
    "le_to": lambda x, y: total_order(x) <= total_order(y),
}  # fmt: skip


def total_order(x: np.ndarray) -> np.ndarray:
    """Return integer keys that sort floats as -NaN < -inf < -0 < 0 < inf < NaN."""
    if x.dtype.kind != "f":
        return x
    bits = x.view(f"i{x.dtype.itemsize}")
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _dtype_kind(equation: Equation) -> str:
    """Return NumPy's letter for the dtype of the first operand, such as "f" for a float."""
    return equation.invars[0].aval.dtype.kind


def _divide(equation: Equation) -> Function:
    """Return division. Integers round towards zero, and a zero divisor gives all bits set."""
    if _dtype_kind(equation) == "f":
        return operator.truediv
    return lambda x, y: np.where(y == 0, ~x.dtype.type(0), (x - np.fmod(x, y)) // y)


def _remainder(equation: Equation) -> Function:
    """Return the remainder with the sign of x. For integers, a zero divisor gives x."""
    if _dtype_kind(equation) == "f":
        return np.fmod
    return lambda x, y: np.where(y == 0, x, np.fmod(x, y))


def _integer_power(equation: Equation) -> Function:
    """Return x ** n by repeated squaring, which is much quicker than `pow`."""
    exponent = equation.params["y"]

    def power(x: np.ndarray) -> np.ndarray:
        result = x if exponent else np.ones_like(x)
        for bit in bin(abs(exponent))[3:]:
            result = result * result * x if bit == "1" else result * result
        return 1 / result if exponent < 0 else result

    return power


def _round(equation: Equation) -> Function:
    """Return rounding to the nearest integer, with ties to even or away from zero."""
    if equation.params["rounding_method"] == RoundingMethod.TO_NEAREST_EVEN:
        return np.rint
    return lambda x: np.where(abs(x - np.trunc(x)) == 0.5, np.trunc(x) + np.sign(x), np.rint(x))


def _select(equation: Equation) -> Function:
    """Return `select_n`, which picks each entry from the case that its first operand numbers."""
    if equation.invars[0].aval.ndim == 0 and _dtype_kind(equation) == "b":
        return lambda which, *cases: cases[-1 if which else 0]
    if equation.invars[0].aval.ndim == 0:
        return lambda which, *cases: cases[min(max(int(which), 0), len(cases) - 1)]
    if _dtype_kind(equation) == "b" and len(equation.invars) == 3:
        return lambda which, if_false, if_true: np.where(which, if_true, if_false)
    return _choose


def _choose(which: np.ndarray, first: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """Pick entries as `np.choose` does, which itself takes at most 63 cases."""
    for number, case in enumerate(others, 1):
        first = np.where(which >= number, case, first)
    return first


def _convert(equation: Equation) -> Function:
    """Return a cast. From floats to integers it saturates, and turns NaN into 0."""
    dtype = equation.params["new_dtype"]
    if _dtype_kind(equation) != "f" or dtype.kind not in "iu":
        return lambda x: x.astype(dtype, copy=False)
    low, high = dtype.type(np.iinfo(dtype).min), dtype.type(np.iinfo(dtype).max)

    def saturated(x: np.ndarray) -> np.ndarray:
        inside = np.where(np.isnan(x), 0, x).astype(dtype)
        return np.where(x >= float(high), high, np.where(x <= float(low), low, inside))

    return saturated


def _reduce_precision(equation: Equation) -> Function | None:
    """Return rounding to float32's precision. Any other format is left to XLA."""
    is_single = (equation.params["exponent_bits"], equation.params["mantissa_bits"]) == (8, 23)
    return (lambda x: x.astype(np.float32).astype(x.dtype)) if is_single else None


def _bitcast(equation: Equation) -> Function | None:
    """Return a view of the bits in another dtype, if that has the same width."""
    dtype = equation.params["new_dtype"]
    is_same_width = dtype.itemsize == equation.invars[0].aval.dtype.itemsize
    return (lambda x: x.view(dtype)) if is_same_width else None


def _shift(shift: Function, kind: str) -> Callable[[Equation], Function]:
    """Make the rule for a shift of bits that are read as signed ("i") or unsigned ("u")."""

    def rule(equation: Equation) -> Function:
        dtype = equation.invars[0].aval.dtype
        read = np.dtype(f"{kind}{dtype.itemsize}")
        return lambda x, by: shift(x.view(read), by.view(read)).view(dtype)

    return rule


def _polynomial(x: np.ndarray, *coefficients: np.ndarray) -> np.ndarray:
    """Evaluate c₀ + c₁x + c₂x² + ... by Horner's rule."""
    *lower, leading = coefficients
    return reduce(lambda total, c: total * x + c, lower[::-1], leading + np.zeros_like(x))


RULES: dict[str, Any] = {name: lambda _, f=f: f for name, f in _WITHOUT_PARAMETERS.items()} | {
    "div": _divide,
    "rem": _remainder,
    "integer_pow": _integer_power,
    "round": _round,
    "reduce_precision": _reduce_precision,
    "select_n": _select,
    "convert_element_type": _convert,
    "bitcast_convert_type": _bitcast,
    "shift_left": _shift(np.left_shift, "u"),
    "shift_right_logical": _shift(np.right_shift, "u"),
    "shift_right_arithmetic": _shift(np.right_shift, "i"),
    "polynomial": lambda _: _polynomial,
}
