"""The sample spaces of a user's own family: a finite set, an interval, or an unspecified set.

Each can integrate and sample an unnormalised density, or says why it cannot.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.distributions import draws
from dualflat.numerics.arrays import Numbers, Shape, as_floats, map_batch
from dualflat.numerics.domains import REAL, Domain, poison
from dualflat.numerics.errors import check_size
from dualflat.numerics.linalg import generic
from dualflat.numerics.quadrature import (
    Panels,
    Quadrature,
    adaptive_panels,
    adaptive_rule,
    bisect,
    on_line,
    onto,
    point_rule,
)

LogKernel = Callable[[Array], Array]
"""An unnormalised log-density, for a batch of observations."""


class ObservationSpace(ABC):
    """A set of possible observations. `domain` tests whether a value lies in it."""

    event_shape: Shape
    domain: Domain

    @abstractmethod
    def rule(self, log_kernel: LogKernel, dtype: jnp.dtype) -> Quadrature:
        """Return a quadrature rule for this density. Its weights are NaN if it is inaccurate."""

    @abstractmethod
    def draw(self, log_kernel: LogKernel, key: Array, shape: Shape, dtype: jnp.dtype) -> Array:
        """Draw observations from the density, in an array of shape `shape + event_shape`."""


class Points(ObservationSpace):
    """A finite set of observations, listed along the first axis. Integrals over it are sums."""

    def __init__(self, points: Numbers):
        self.points = np.asarray(as_floats({"`points`": points})[0])
        if self.points.ndim == 0 or len(self.points) < 2:
            raise ValueError(f"`points` must list two or more observations, got {self.points}.")
        REAL.check(self.points, "`points`")
        self.event_shape = self.points.shape[1:]
        rows = self.points.reshape(len(self.points), -1)
        check_size(*rows.shape, "The support", "Give a `log_partition` instead.")
        if len(np.unique(rows, axis=0)) < len(rows):
            raise ValueError("`points` lists an observation twice. Use `carrier` to weight them.")
        self.domain = Domain("one of the family's `points`", self._contains, len(self.event_shape))

    def rule(self, log_kernel: LogKernel, dtype: jnp.dtype) -> Quadrature:
        rule = point_rule(jnp.asarray(self.points, dtype))
        return rule.keep(log_kernel(rule.nodes) != -jnp.inf)

    def draw(self, log_kernel: LogKernel, key: Array, shape: Shape, dtype: jnp.dtype) -> Array:
        points = jnp.asarray(self.points, dtype)
        return points[draws.choice(key, log_kernel(points), shape)]

    def _contains(self, x: Array) -> Array:
        """Return whether each `x` is one of the points, by a binary search."""
        # The points are sorted by their projection on a pseudo-random vector. Only the 16 whose
        # projections lie next to that of x are compared with it, which allows for rounding.
        rows = self.points.reshape(len(self.points), -1).astype(x.dtype)
        direction = generic(rows.shape[1:], x.dtype)
        rows = rows[np.argsort(rows @ direction)]
        x = x.reshape(*x.shape[: x.ndim - len(self.event_shape)], -1)
        place = jnp.searchsorted(rows @ direction, jnp.sum(x * direction, axis=-1))
        nearby = jnp.take(rows, place[..., None] + jnp.arange(-8, 8), axis=0, mode="clip")
        return (nearby == x[..., None, :]).all(-1).any(-1)


class Interval(ObservationSpace):
    """An interval of the real line, whose ends may be infinite. Its quadrature is adaptive."""

    event_shape = ()

    def __init__(self, lower: float, upper: float):
        self.bounds = lower, upper = float(lower), float(upper)
        if not lower < upper:
            raise ValueError(f"An interval must have lower < upper, got {self.bounds}.")
        self.domain = Domain(
            f"finite and from {lower:g} to {upper:g}",
            lambda x: (x >= lower) & (x <= upper) & (abs(x) < math.inf),
            bounds=self.bounds,
        )

    def rule(self, log_kernel: LogKernel, dtype: jnp.dtype) -> Quadrature:
        return adaptive_rule(log_kernel, self.bounds, dtype)

    def draw(self, log_kernel: LogKernel, key: Array, shape: Shape, dtype: jnp.dtype) -> Array:
        """Choose one of the quadrature's subintervals by its mass, and invert the cdf within it."""
        panels, accurate = adaptive_panels(log_kernel, self.bounds, dtype)
        integrand = on_line(log_kernel, self.bounds)
        log_masses = panels.log_masses(integrand)
        panel_key, position_key = jax.random.split(key)
        chosen = draws.choice(panel_key, log_masses, shape)
        targets = log_masses[chosen] - draws.exponential(position_key, shape, dtype)

        def invert(panel: Panels, target: Array) -> Array:
            def is_below(fraction: Array) -> Array:
                return panel.part(0, fraction).log_masses(integrand) < target

            return panel.position(bisect(is_below, jnp.zeros((), dtype), jnp.ones((), dtype)))

        on_the_line = map_batch(invert, shape, jax.tree.map(lambda a: a[chosen], panels), targets)
        return poison(onto(self.bounds, on_the_line)[0], accurate)


class Unspecified(ObservationSpace):
    """A set of which only the shape of an element is known."""

    def __init__(self, event_shape: Shape):
        self.event_shape = event_shape
        axes = tuple(range(-len(event_shape), 0))
        self.domain = Domain("finite", lambda x: REAL.contains(x).all(axes), len(event_shape))

    def rule(self, *_: object) -> NoReturn:
        raise TypeError("This needs the family's support. Give it `points` or an `interval`.")

    def draw(self, *_: object) -> NoReturn:
        self.rule()
