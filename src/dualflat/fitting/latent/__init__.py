"""Mixed models: `fit(..., random=)`, which integrates Gaussian random effects out of a likelihood.

The design follows TMB (Kristensen et al., 2016). The *inner* parameters are those that are
integrated out: the random effects, and under REML also the coefficients of the mean. The *outer*
parameters are the rest. For each value of the outer ones, Newton's method finds the mode of the
inner ones, and the Laplace approximation or quadrature around it gives the marginal likelihood.

The modules, in the order in which a fit uses them:

1. `random_effects` reads the `random` argument, and `model` holds it with the data.
2. `structure` finds the role of each parameter, and `starts` a starting point.
3. `joint`, `integral` and `marginal` evaluate the marginal likelihood and its derivatives.
4. `search` maximises it, helped by `boundary` and `accuracy`.
5. `endpoint`, `conditional` and `presentation` turn the maximum into a result.
"""
