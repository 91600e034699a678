"""Fits in which each row of the data reads few of the parameters, as with a factor of many levels.

A row's loss depends on the parameters only through a few *linear predictors*, η = J θ, as in a
generalised linear model. JAX differentiates the loss in η (`response.py`), and the chain rule
through the constant sparse J runs on NumPy and SciPy (`design.py`). `rows.py` joins the two.

A parameter is *shared* if every row reads it, as a slope is, and is *looked up* if a row picks it
by an index, as a group's level is. Shared parameters give the metric dense columns.
"""
