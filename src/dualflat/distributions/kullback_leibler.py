"""The Kullback-Leibler divergence: in closed form within a family, and otherwise by quadrature."""

from jax import Array

from dualflat.distributions.base import Distribution, computed
from dualflat.distributions.binary import Binomial
from dualflat.distributions.flat import ExponentialFamily, check_same_family
from dualflat.distributions.integrals import integrate_kl
from dualflat.distributions.pairs import as_divergence_of, broadcast_pair, in_common_family
from dualflat.execution.policy import lazy_jit
from dualflat.numerics.control import is_concrete


def kl(p: Distribution, q: Distribution) -> Array:
    """Return the Kullback-Leibler divergence KL(p ‖ q) = E_p[log p − log q], in nats.

    It is never negative, exactly 0 for equal arguments, and accurate for close ones. It is ∞ if
    `p` has an atom, or any mass, where `q` has none.

    Args:
        p: The distribution under which the expectation is taken.
        q: A member of the same family. Univariate distributions may be of different families, if
            both are on the counts or on the same interval. A `MultivariateNormal` and an
            `Independent` of normals can be compared too, in either order.

    Returns:
        An array whose shape is the two batch shapes, broadcast.

    Raises:
        TypeError: If the pair has no closed form, and cannot be integrated in one dimension.
        ValueError: If the event shapes differ.
        ConvergenceError: If the integral does not converge, as when it is infinite.

    Examples:
        >>> print(dfl.kl(dfl.Normal(0.0, 1.0), dfl.Normal([0.0, 1.0, 2.0], 1.0)))  # ½ (Δ loc)²
        [0.  0.5 2. ]
    """
    p, q = in_common_family(p, q)
    has_closed_form = type(p) is type(q)
    if isinstance(p, Binomial) and isinstance(q, Binomial):
        same = p.total_count == q.total_count  # Different totals are different families.
        has_closed_form = not is_concrete(same) or bool(same.all())
    if has_closed_form and isinstance(p, ExponentialFamily):
        q = check_same_family(p, q)
    return computed(_kl(p, q, has_closed_form), "The divergence", p, q)


@lazy_jit
def _kl(p: Distribution, q: Distribution, has_closed_form: bool) -> Array:
    """Compute KL for a checked pair, by the family's formula or by quadrature."""
    p, q = broadcast_pair(p, q)
    value = p.kl_to(q) if has_closed_form else integrate_kl(p, q)
    return as_divergence_of(value, p, q)
