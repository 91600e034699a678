"""Drawn runs of an optimizer: the gradients that it is fed, and what every run must obey."""

from typing import NamedTuple

import numpy as np
from numpy.testing import assert_array_equal


class Script(NamedTuple):
    """The gradients do not depend on the parameters, so rounding errors are not amplified."""

    start: list
    gradients: list
    """For each step, an array for each leaf."""
    idle: np.ndarray
    """For each step and leaf, whether its gradient is 0."""
    pauses: set
    """The steps before which the run is saved and resumed."""

    def scaled(self, unit):
        return self._replace(gradients=[[unit * a for a in step] for step in self.gradients])

    def with_complex(self, leaves):
        """Each of those leaves gets imaginary parts, which are arbitrary multiples of the real."""

        def turned(a):
            return np.asarray(a * (1 + 1j * np.random.default_rng(0).normal(size=a.shape)))

        def each(arrays):
            return [turned(a) if i in leaves else a for i, a in enumerate(arrays)]

        return self._replace(start=each(self.start), gradients=[*map(each, self.gradients)])

    def with_idle_rows(self):
        """In each step, only a fifth of the rows of each matrix keep their gradient."""
        rng = np.random.default_rng(0)

        def thinned(a):
            if a.ndim != 2:
                return a
            return np.where(rng.permutation(len(a))[:, None] <= len(a) // 5, a, 0)

        return self._replace(gradients=[[*map(thinned, step)] for step in self.gradients])


def draw_complex(case, script):
    """The script with some complex leaves, or as it is. It changes no other choice of a seed."""
    is_complex = case.aside("complex", 0.2)
    return script.with_complex(range(0, len(script.start) * is_complex, 2))


def draw_shape(rng):
    """Sides on either side of the limits on a block's width, its aspect and the count of blocks."""
    sides = [0, 1, 2, 3, 4, 6, 7, 16, 17, 24, 25, 34, 97, 256, 258]
    chances = np.array([0.2] + [1] * 12 + [0.1] * 2)
    rank = rng.choice(5, p=[0.1, 0.25, 0.5, 0.1, 0.05])
    if rank > 2:
        return tuple(int(side) for side in rng.integers(1, 6, rank))
    return tuple(int(side) for side in rng.choice(sides, rank, p=chances / chances.sum()))


def draw_shapes(case):
    """Some are repeated or transposed, so that they share a stack."""
    shapes = [(3, 2), *(draw_shape(case.rng) for _ in range(case.rng.integers(4)))]
    shapes += [shape[:: case.rng.choice([1, -1])] for shape in shapes if case.rng.random() < 0.4]
    return case.note("shapes", [shapes[i] for i in case.rng.permutation(len(shapes))])


def draw_script(case, shapes):
    rng, steps = case.rng, case.pick("steps", [3, 6, 12, 23])
    spread, noise = case.pick("spread", [0, 0.01, 1]), case.pick("noise", [0, 0.1, 10])
    start = [np.asarray(spread * rng.normal(size=shape)) for shape in shapes]
    signals = [rng.lognormal(0, 2) * rng.normal(size=shape) for shape in shapes]

    idle = np.zeros((steps, len(shapes)), bool)
    for leaf in np.flatnonzero(rng.random(len(shapes)) < case.pick("idle leaves", [0, 0.4, 1])):
        idle[slice(*sorted(rng.integers(steps + 1, size=2))), leaf] = True
    factors = np.where(idle, 0, case.magnitude("unit", 1e-6, 1e6))
    step = rng.integers(steps)
    factors[step] *= case.pick("bad batch", {"none": 1, "spike": 1e4, "NaN": np.nan}, [4, 1, 1])
    gradients = [
        [
            np.asarray(f * a * (1 + noise * rng.normal(size=np.shape(a))))
            for f, a in zip(row, signals, strict=True)
        ]
        for row in factors
    ]
    pauses = case.note("pauses", {int(step) for step in rng.integers(steps, size=2)})
    return Script(start, gradients, factors == 0, pauses)


def check_run(run, script, has_weight_decay, has_unit=False):
    """Judge `run`, which maps a script to the leaves at the start and after each step.

    Args:
        has_weight_decay: Whether a leaf may move without a gradient.
        has_unit: Whether the steps may depend on the unit of the loss.

    Returns:
        That path, for the unbroken run.
    """
    unbroken = script._replace(pauses=set())
    path = run(unbroken)
    assert all(np.isfinite(leaf).all() for leaf in path[-1])
    variants = {"resumed": script} | ({} if has_unit else {"other unit": unbroken.scaled(2.0**10)})
    for name, other in variants.items():
        for found, expected in zip(run(other)[-1], path[-1], strict=True):
            assert_array_equal(found, expected, name)
    for step, gradients in enumerate(script.gradients):
        is_skipped = not all(np.isfinite(a).all() for a in gradients)
        for leaf in np.flatnonzero(is_skipped | (script.idle[step] & (not has_weight_decay))):
            assert_array_equal(path[step + 1][leaf], path[step][leaf], f"leaf {leaf}, step {step}")
    return path
