"""Train a DeepXDE model with `GaussNewton`: the heat equation u_t = 0.4 u_xx on a rod.

Run it with `pip install deepxde` and `DDE_BACKEND=pytorch python examples/deepxde_heat.py`.
"""

import deepxde as dde
import numpy as np
import torch

import dualflat.torch

dde.config.set_default_float("float64")
dde.config.set_random_seed(0)


def heat(x, u):
    """Return the residual of the PDE. The columns of `x` are position and time."""
    return dde.grad.jacobian(u, x, j=1) - 0.4 * dde.grad.hessian(u, x, i=0, j=0)


def exact(x):
    return np.sin(np.pi * x[:, :1]) * np.exp(-0.4 * np.pi**2 * x[:, 1:])


domain = dde.geometry.GeometryXTime(dde.geometry.Interval(0, 1), dde.geometry.TimeDomain(0, 1))
conditions = [
    dde.icbc.DirichletBC(domain, lambda _: 0, lambda _, on_boundary: on_boundary),
    dde.icbc.IC(domain, exact, lambda _, on_initial: on_initial),
]
counts = {"num_domain": 600, "num_boundary": 100, "num_initial": 100}
data = dde.data.TimePDE(domain, heat, conditions, train_distribution="pseudo", **counts)
model = dde.Model(data, dde.nn.FNN([2, 16, 16, 1], "tanh", "Glorot normal"))


def closure():
    """Return the residuals of the PDE and its conditions, by giving DeepXDE an identity loss."""
    x = torch.as_tensor(data.train_x).requires_grad_()
    residuals = data.losses(None, model.net(x), lambda _, residual: residual, x, model)
    dde.grad.clear()
    return residuals


optimizer = dualflat.torch.GaussNewton(model.net.parameters())
for _ in range(60):
    # The boundary points must stay, since DeepXDE caches the values of the conditions at them.
    data.resample_train_points(bc_points=False)
    optimizer.step(closure)

points = domain.random_points(5000)
predicted = model.net(torch.as_tensor(points)).detach().numpy()
print(f"Relative error: {dde.metrics.l2_relative_error(exact(points), predicted):.1e}")
