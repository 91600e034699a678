"""Pictures of geometries, optimizers and fits, drawn with matplotlib.

Each function draws on the axes that it is given, or makes a figure, and returns the axes. It checks
its input before it makes a figure, and changes none of matplotlib's settings.
"""

from importlib.util import find_spec

if find_spec("matplotlib") is None:
    raise ModuleNotFoundError(
        "dualflat.plot needs matplotlib. Install it, or dualflat's extra `plot`.", name="matplotlib"
    )

from dualflat.plot.balls import divergence_balls, fisher_ellipses
from dualflat.plot.conjugates import legendre
from dualflat.plot.equations import equation_residuals
from dualflat.plot.landscapes import optimizer_paths, two_charts
from dualflat.plot.lines import dual_geodesics, geodesics, geometry_geodesics, simplex_geodesics
from dualflat.plot.mirror import mirror_and_natural_gradient
from dualflat.plot.residuals import diagnostics
from dualflat.plot.series import convergence, densities, spectrum
from dualflat.plot.transport import dual_transport
from dualflat.plot.triangle import pythagoras

__all__ = [
    "convergence",
    "densities",
    "diagnostics",
    "divergence_balls",
    "dual_geodesics",
    "dual_transport",
    "equation_residuals",
    "fisher_ellipses",
    "geodesics",
    "geometry_geodesics",
    "legendre",
    "mirror_and_natural_gradient",
    "optimizer_paths",
    "pythagoras",
    "simplex_geodesics",
    "spectrum",
    "two_charts",
]
