"""Physics-informed neural networks (PINNs), trained by Gauss-Newton steps on fresh points.

Throughout this package, a *point* is a collocation point: one row of the inputs at which a residual
is evaluated. The flat vector of parameters is `theta`. A *term* is an equation or, in an inverse
problem, the misfit of the measurements, which is always the last term.
"""
