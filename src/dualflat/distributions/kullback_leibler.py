"""The Kullback-Leibler divergence."""

from jax import Array

from dualflat.distributions.base import Distribution, computed
from dualflat.distributions.binary import Binomial
from dualflat.distributions.flat import ExponentialFamily, check_same_family
from dualflat.distributions.integrals import integrate_kl
from dualflat.distributions.pairs import as_divergence_of, broadcast_pair, in_common_family
from dualflat.execution.policy import lazy_jit
from dualflat.numerics.control import is_concrete


def kl(p: Distribution, q: Distribution) -> Array:
    """KL(p ‖ q) = E_p[log p − log q], broadcast over batch axes.

    It is never negative, exactly 0 for equal arguments, and accurate for close ones. Univariate
    distributions on the same support may be of different families. A `MultivariateNormal` and an
    `Independent` of normals have the closed form, in either order.
    """
    p, q = in_common_family(p, q)
    is_closed = type(p) is type(q)
    if isinstance(p, Binomial) and isinstance(q, Binomial):
        same = p.total_count == q.total_count
        is_closed = not is_concrete(same) or bool(same.all())
    if is_closed and isinstance(p, ExponentialFamily):
        q = check_same_family(p, q)
    return computed(_kl(p, q, is_closed), "The divergence", p, q)


@lazy_jit
def _kl(p: Distribution, q: Distribution, is_closed: bool) -> Array:
    p, q = broadcast_pair(p, q)
    value = p.kl_to(q) if is_closed else integrate_kl(p, q)
    return as_divergence_of(value, p, q)
