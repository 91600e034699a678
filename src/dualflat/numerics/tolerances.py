"""The library's relative tolerances, as powers of the machine epsilon ε of an array's dtype.

They are listed from the tightest to the loosest, with their values in float64.
"""

from dualflat.numerics.linalg import HasDType, epsilon


def rank_tolerance(like: HasDType) -> float:
    """Return ε^¾ (2e-12): a part this small beside the whole counts as zero.

    A long sum can round by as much, so a smaller eigenvalue or pivot may be only rounding.
    """
    return epsilon(like) ** 0.75


def solve_tolerance(like: HasDType) -> float:
    """Return ε^0.6 (4e-10): what an iteration aims at, clear of the rounding of its steps."""
    return epsilon(like) ** 0.6


def rounding_tolerance(like: HasDType) -> float:
    """Return √ε (1e-8): the largest discrepancy that may be put down to rounding.

    The square of a smaller term is lost beside 1.
    """
    return epsilon(like) ** 0.5


def acceptance_tolerance(like: HasDType) -> float:
    """Return ε^0.4 (5e-7): the largest error at which a result still passes.

    It is looser than √ε, which is as well as a minimum can be located from values alone.
    """
    return epsilon(like) ** 0.4


def difference_step(like: HasDType, order: int = 1) -> float:
    """Return the best step h for a central difference, for a derivative of this order n.

    It balances the truncation error h² against the rounding error ε / hⁿ.
    """
    return epsilon(like) ** (1 / (order + 2))
