"""Mirror descent beside natural gradient descent, in the two affine charts of a potential."""

from collections.abc import Iterable

import jax
import numpy as np
import optax
from jax import Array
from matplotlib.axes import Axes

from dualflat.execution.policy import lazy_jit
from dualflat.geometry.construction import stage
from dualflat.geometry.geometry import Geometry
from dualflat.numerics.arrays import Numbers, to_jax
from dualflat.numerics.derivatives import Map
from dualflat.numerics.domains import POSITIVE
from dualflat.numerics.errors import DomainError, check_count
from dualflat.plot import canvas
from dualflat.plot.inputs import Names, read_names, read_number, read_point
from dualflat.plot.landscapes import two_charts
from dualflat.potentials import Potential
from dualflat.potentials.base import as_potential
from dualflat.solve.transformations.mirror_descent import MirrorState, mirror_descent
from dualflat.solve.transformations.trust_region import trust_region

_PIECES = 12
"""The number of segments that draw a step, which is straight in one chart but not the other."""


def mirror_and_natural_gradient(
    loss: Map,
    potential: Potential | Map,
    start: Numbers,
    learning_rate: float,
    *,
    steps: int = 20,
    names: Names = None,
    axes: Iterable[Axes] | None = None,
) -> canvas.Panels:
    """Run mirror descent and natural gradient descent, and draw both in θ and in η = ∇ψ(θ).

    Both methods leave a point in the same direction. Natural gradient descent takes its step on a
    straight line in θ, and mirror descent on one in η, so they agree as the learning rate falls.
    A step that would leave the domain is halved.

    Args:
        loss: A function of θ.
        potential: A convex ψ of two free coordinates. Its Hessian is the metric.
        start: The first θ.
        learning_rate: The multiple of the gradient that each method steps by.
        steps: The number of steps of each method.
        names: The labels of the two coordinates θ.
        axes: The two axes to draw on. By default a new figure is made.

    Returns:
        The axes for θ and for η.

    Raises:
        DomainError: If `start` lies outside the domain, or a method cannot take a step.

    Examples:
        >>> loss = lambda t: jnp.sum((t - jnp.array([2.0, 0.5])) ** 2)
        >>> entropy = dfl.potentials.OrthantEntropy()
        >>> axes = dfl.plot.mirror_and_natural_gradient(loss, entropy, [0.5, 2], 0.2, steps=5)
    """
    names = read_names(names, 2, start) or ("θ[0]", "θ[1]")
    point, steps = to_jax(read_point(start, "`start`")), check_count(steps, "steps")
    rate = read_number(learning_rate, "`learning_rate`", POSITIVE)
    geometry, psi = Geometry.from_potential(potential), as_potential(potential)
    geometry.natural_gradient(loss, point)  # This raises an error if the start is unusable.
    loss_gradient = stage(jax.grad(loss), point)
    optimizers = {
        "natural gradient": trust_region(geometry, np.inf, learning_rate=rate),
        "mirror descent": mirror_descent(psi, rate),
    }
    natural, mirror = (
        _run_optimizer(name, each, loss_gradient, point, steps) for name, each in optimizers.items()
    )
    in_eta = _subdivided(np.asarray(psi.gradient(mirror)))
    paths = dict(zip(optimizers, [_subdivided(natural), psi.inverse_gradient(in_eta)], strict=True))
    panels = two_charts(
        loss,
        paths,
        psi.gradient,
        psi.inverse_gradient,
        names=names,
        other_names=("η[0]", "η[1]"),
        axes=axes,
    )
    for ax in panels:
        for line in canvas.entries(ax)[-2:]:
            line.set(markevery=_PIECES)
    canvas.set_title(panels[0], "Natural gradient steps are straight in θ")
    canvas.set_title(panels[1], "Mirror descent's steps are straight in η")
    return panels


def _subdivided(points: np.ndarray) -> np.ndarray:
    """Return the polygon through the rows of `points`, with each edge cut into `_PIECES`."""
    places = np.arange((len(points) - 1) * _PIECES + 1) / _PIECES
    return np.column_stack([np.interp(places, np.arange(len(points)), a) for a in points.T])


def _run_optimizer(
    name: str, optimizer: optax.GradientTransformation, loss_gradient: Map, start: Array, steps: int
) -> np.ndarray:
    """Return an optimizer's iterates as rows, or raise `DomainError` if a step fails."""

    @lazy_jit
    def step(point: Array, state: optax.OptState) -> tuple[Array, optax.OptState, Array]:
        updates, state = optimizer.update(gradient := loss_gradient(point), state, point)
        return point + updates, state, gradient

    path, state = [start], optimizer.init(start)
    for index in range(steps):
        point, state, gradient = step(path[-1], state)
        is_skipped = isinstance(state, MirrorState) and state.skipped
        if is_skipped or not np.isfinite([point, gradient]).all():
            raise DomainError(
                f"Step {index} of {name} cannot be taken from θ = {path[-1]}, where the gradient "
                f"is {gradient}. Lower `learning_rate`."
            )
        path.append(point)
    return np.array(path)
