"""The convergence test: is the point where a solver stopped a local minimum, and if not, why?

A small gradient proves little. It is also small at a saddle, on a plateau, and far along the way to
an optimum at infinity, as in a separated logistic regression. So the loss itself is followed along
rays, in the directions where it is most likely to stay level or to fall. The test looks only at the
point, never at the path to it, and measures changes of the loss against its rounding error, so the
verdict depends neither on the start nor on any unit.

`survey.py` chooses the rays, `rays.py` and `probe.py` follow them, and `lines.py` and `verdict.py`
draw the conclusions.
"""
