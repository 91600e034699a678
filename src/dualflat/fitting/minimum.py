"""The result of `minimize`."""

import equinox as eqx
import numpy as np
from jax import Array
from jaxtyping import PyTree

from dualflat.numerics.text import Text
from dualflat.solve.results import Outcome


class Minimum(Outcome):
    """The result of `minimize`. It prints as its `summary()`.

    Examples:
        >>> result = dfl.minimize(lambda x: jnp.sum((x - 2) ** 2) + 1, jnp.zeros(2))
        >>> print(np.round(result.params, 6), round(float(result.loss), 6), result.converged)
        [2. 2.] 1.0 True
    """

    direction: PyTree
    """After a failure, a change of `params` along which the loss falls or stays level."""
    gap: Array
    """The duality gap: a convex loss lies at most this far above its minimum. It is ∞ unless every
    leaf's domain is bounded: a simplex, a box, or the matrices of trace 1."""
    method: str = eqx.field(static=True)
    """The method that was chosen, in words."""

    def summary(self) -> Text:
        """Return the method, the loss and the point, as text."""
        gap = f"   duality gap {float(self.gap):.2g}" if np.isfinite(self.gap) else ""
        lines = [f"{self._headline()} of {self.method}", f"loss {float(self.loss):.12g}{gap}"]
        return Text("\n".join([*lines, self._estimate(), self.message]).strip())
