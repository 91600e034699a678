"""NumPy rules for JAX's default random generator, which give the same bits.

The generator is Threefry-2x32 with 20 rounds (Salmon et al., 2011): it hashes a key and a counter
to 64 random bits. A key is held as one 64-bit integer, so that keys are rearranged like any other
array. A function that takes an `equation` returns the NumPy function that runs it, or `None` to
leave it to XLA.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from dualflat.execution.primitives import Equation

Function = Callable[..., Any]

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def _halves(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split 64-bit integers into their high and low 32 bits."""
    return (words >> 32).astype(np.uint32), words.astype(np.uint32)


def _joined(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    """Join high and low 32 bits into 64-bit integers."""
    return high.astype(np.uint64) << 32 | low.astype(np.uint64)


def _threefry(key: np.ndarray, counter: np.ndarray) -> np.ndarray:
    """Hash each key and counter to 64 bits, in five blocks of four rounds."""
    first, second = _halves(key)
    schedule = first, second, first ^ second ^ _PARITY
    x, y = _halves(counter)
    x, y = x + first, y + second
    for block in range(1, 6):
        for bits in _ROTATIONS[1 - block % 2]:
            x = x + y
            y = x ^ (y << bits | y >> 32 - bits)
        x, y = x + schedule[block % 3], y + schedule[(block + 1) % 3] + block
    return _joined(x, y)


def _split(equation: Equation) -> Function:
    """Return `random.split`, whose new keys are the hashes of the counters 0, 1, 2, ..."""
    shape = equation.params["shape"]
    return lambda keys: _threefry(
        keys.reshape(keys.shape + (1,) * len(shape)),
        np.arange(prod(shape), dtype=np.uint64).reshape(shape),
    )


def _bits(equation: Equation) -> Function | None:
    """Return `random.bits`. For 32 bits or fewer, the two words of each hash are xor-ed."""
    words, dtype = _split(equation), equation.outvars[0].aval.dtype
    if equation.params.get("num_streams", 1) != 1:
        return None

    def bits(keys: Any) -> Any:
        drawn = words(keys) if dtype == np.uint64 else np.bitwise_xor(*_halves(words(keys)))
        return [drawn.astype(dtype)] if equation.primitive.multiple_results else drawn.astype(dtype)

    return bits


def _seed(seed: np.ndarray) -> np.ndarray:
    """Make a key of a seed. A seed of up to 32 bits fills only the low half, even if negative."""
    return seed.astype(np.uint64 if seed.dtype.itemsize == 8 else np.uint32).astype(np.uint64)


def unwrap(keys: np.ndarray) -> np.ndarray:
    """Convert keys to JAX's raw key data: two 32-bit words along a new last axis."""
    return np.stack(_halves(keys), -1)


def wrap(data: np.ndarray) -> np.ndarray:
    """Convert JAX's raw key data to keys."""
    return _joined(data[..., 0], data[..., 1])


RULES: dict[str, Callable[[Equation], Function | None]] = {
    "random_seed": lambda _: _seed,
    "random_split": _split,
    "random_bits": _bits,
    "random_fold_in": lambda _: lambda keys, data: _threefry(keys, data.astype(np.uint64)),
    "random_wrap": lambda _: wrap,
    "random_unwrap": lambda _: unwrap,
}
