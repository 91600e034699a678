"""`GaussNewton`: the Levenberg-Marquardt step of `fit_equations`, as a PyTorch optimizer."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from dualflat.gauss_newton.metric import GaussNewtonMetric, Solve
from dualflat.gauss_newton.step import FIRST_DAMPING, levenberg_marquardt_step
from dualflat.torch.jacobian import fill_jacobian

Closure = Callable[[], Tensor | Sequence[Tensor]]

MAX_JACOBIAN_ENTRIES = 10**8
"""The Jacobian is held whole, which at this size takes 800 MB."""

_NOT_REPEATABLE = (
    "The closure gave other residuals for the same parameters. Take the batch, and any random "
    "numbers that are not PyTorch's, outside it."
)


class GaussNewton(torch.optim.Optimizer):
    """Minimise a sum of squared residuals by damped Gauss-Newton (Levenberg-Marquardt) steps.

    This is the natural gradient with the exact metric, and it needs no learning rate. It suits
    physics-informed neural networks (PINNs) and small regressions. A step holds a Jacobian with a
    row for each residual and a column for each parameter, of at most 10⁸ entries. It runs in one
    process. Parameters in float32 reach about five digits, on inputs that are centred and scaled.

    Args:
        params: The parameters or parameter groups, as for any PyTorch optimizer.
        lr: A number in [0, 1] that multiplies the chosen step. A group with 0 is frozen.
        balance: Whether each tensor of residuals is weighted so that its part of the Gauss-Newton
            matrix has the same trace. The units of the equations then do not matter. Without it,
            the loss is the plain sum of all squares, as a regression with a penalty needs.

    Raises:
        ValueError: `lr` is out of range, or a group has its own `balance`.
        TypeError: A parameter is complex.

    Examples:
        Recover the amplitude and the rate of y = 2 exp(−3t).

        >>> import torch
        >>> from dualflat.torch import GaussNewton
        >>> t = torch.linspace(0, 1, 20)
        >>> w = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = GaussNewton([w])
        >>> for _ in range(10):
        ...     loss = optimizer.step(lambda: w[0] * torch.exp(-w[1] * t) - 2 * torch.exp(-3 * t))
        >>> [round(value, 3) for value in w.tolist()]
        [2.0, 3.0]
    """

    def __init__(self, params: ParamsT, lr: float = 1.0, *, balance: bool = True) -> None:
        super().__init__(params, {"lr": lr, "balance": balance})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters, after checking its options."""
        super().add_param_group(param_group)
        group = self.param_groups.pop()  # It has its defaults now, and is put back if it is valid.
        if not 0 <= group["lr"] <= 1:
            raise ValueError(f"`lr` must be in [0, 1], got {group['lr']}.")
        if group["balance"] != self.defaults["balance"]:
            raise ValueError("`balance` is the whole optimizer's, so no group can have its own.")
        if any(p.is_complex() for p in group["params"]):
            raise TypeError("Complex parameters are not supported. Hold their two parts apart.")
        self.param_groups.append(group)
        # `torch.distributed.checkpoint` would fill an empty state by a step without a closure.
        for p in group["params"]:
            self.state[p].update(step=0, damping=FIRST_DAMPING)

    @torch.compiler.disable
    def step(self, closure: Closure) -> Tensor:
        """Take one step.

        Args:
            closure: It returns a tensor of residuals or a list of them, each with the points along
                its first axis. A complex number counts as two residuals. It is called several
                times, so it must not call `backward` or update running statistics. PyTorch's
                random numbers are the same in each of these calls, and new in the next step.

        Returns:
            The sum of the tensors' mean squares before the step.

        Raises:
            ValueError: A residual or its gradient is not finite, the closure does not repeat its
                residuals, or the Jacobian is too large. The parameters are then unchanged.
            TypeError: The closure returns a loss in place of residuals.
        """
        if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
            raise RuntimeError("GaussNewton runs in one process, and would let replicas drift.")
        rates = {p: float(group["lr"]) for group in self.param_groups for p in group["params"]}
        parameters = [p for p, rate in rates.items() if rate and p.requires_grad and p.numel()]
        evaluate = _repeatable(closure, {p.device for p in rates})
        tensors = evaluate()
        for index, tensor in enumerate(tensors):
            if not tensor.isfinite().all():
                raise ValueError(
                    f"The closure's tensor {index} holds a residual that is not finite."
                )
        loss = torch.stack([a.detach().square().mean() for a in tensors if a.numel()]).sum()
        if not parameters:
            return loss

        state = self.state[next(iter(rates))]  # Every parameter has a copy of the same state.
        steps, damping = state.get("step", 0), state.get("damping", FIRST_DAMPING)
        theta = _flat(parameters)
        jacobian, scales = _weighted_jacobian(tensors, parameters, self.param_groups[0]["balance"])
        residuals = scales * _flat(tensors)
        del tensors  # Their graph is no longer needed.

        def residuals_after(displacement: Tensor) -> Tensor:
            _assign(parameters, theta + displacement)
            if len(after := _flat(evaluate())) != len(scales):
                raise ValueError(_NOT_REPEATABLE)
            return scales * after

        try:
            # The tolerance allows for a GPU, whose sums can differ from one call to the next.
            if (residuals_after(0 * theta) - residuals).norm() > 0.1 * residuals.norm():
                raise ValueError(_NOT_REPEATABLE)
            metric = _TorchMetric(jacobian)
            taken = levenberg_marquardt_step(metric, theta, residuals, residuals_after, damping)
            multipliers = _flat([torch.full_like(p, rates[p]) for p in parameters])
            theta = theta + multipliers * taken.displacement
        finally:  # The trials have moved the parameters, even if an error or Ctrl-C follows.
            _assign(parameters, theta)
        for p in rates:
            self.state[p].update(step=steps + 1, damping=taken.damping)
        return loss


def _repeatable(closure: Closure, devices: set[torch.device]) -> Callable[[], list[Tensor]]:
    """Wrap the closure so that each call sees the same random numbers, and gives real tensors."""
    modules = {d: torch.get_device_module(d) for d in devices if d.type != "cpu"}
    cpu_state = torch.get_rng_state()
    device_states = {device: module.get_rng_state(device) for device, module in modules.items()}

    @torch.enable_grad()
    def evaluate() -> list[Tensor]:
        torch.set_rng_state(cpu_state)
        for device, module in modules.items():
            module.set_rng_state(device_states[device], device)
        returned: Any = closure()
        tensors = list(returned) if isinstance(returned, list | tuple) else [returned]
        if not all(isinstance(a, Tensor) for a in tensors) or not any(a.ndim for a in tensors):
            raise TypeError(
                "The closure must return residuals and not a loss: a tensor, or a list of tensors, "
                "with a row for each point."
            )
        return [torch.view_as_real(a.resolve_conj()) if a.is_complex() else a for a in tensors]

    return evaluate


def _weighted_jacobian(
    tensors: list[Tensor], parameters: list[Tensor], balance: bool
) -> tuple[Tensor, Tensor]:
    """Return the Jacobian of all tensors with its rows scaled, and the scale of each row.

    With `balance`, each tensor's rows get a Frobenius norm of 1. Without it, all rows together do.
    """
    rows, size = sum(a.numel() for a in tensors), sum(p.numel() for p in parameters)
    if rows * size > MAX_JACOBIAN_ENTRIES:
        raise ValueError(
            f"The Jacobian would have {rows:,} x {size:,} entries, and the limit is "
            f"{MAX_JACOBIAN_ENTRIES:,}. Give each step fewer points, and new ones."
        )
    if not any(a.requires_grad for a in tensors):
        raise ValueError("No residual of the closure depends on the parameters.")
    jacobian = _flat(parameters).new_zeros(rows, size)
    blocks = jacobian.split([a.numel() for a in tensors])
    for tensor, block in zip(tensors, blocks, strict=True):
        if tensor.requires_grad and tensor.numel():
            # The components at one point share rows of the layers, so each takes its own passes.
            with torch.enable_grad():
                components = torch.atleast_1d(tensor).unsqueeze(-1).flatten(1).unbind(1)
            for i, component in enumerate(components):
                fill_jacobian(block[i :: len(components)], component, parameters)

    norms = torch.stack([torch.linalg.vector_norm(block) for block in blocks])
    for index in torch.nonzero(~norms.isfinite())[:1]:
        raise ValueError(f"The closure's tensor {int(index)} has a gradient that is not finite.")
    norms = norms if balance else norms.norm().expand(len(norms))
    counts = torch.tensor([len(block) for block in blocks], device=norms.device)
    scales = torch.where(norms > 0, 1 / norms, 0).repeat_interleave(counts)
    return jacobian.mul_(scales[:, None]), scales


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    """Copy tensors into one vector, in float64 if the device has it.

    Forming JᵀJ squares the Jacobian's condition number, for which float32 has too few digits.
    """
    dtype = torch.float32 if tensors[0].is_mps else torch.float64
    return torch.cat([a.detach().flatten().to(tensors[0].device, dtype) for a in tensors])


@torch.no_grad()
def _assign(parameters: list[Tensor], theta: Tensor) -> None:
    """Write a flat vector into the parameters."""
    for p, values in zip(parameters, theta.split([p.numel() for p in parameters]), strict=True):
        p.copy_(values.view_as(p))


class _TorchMetric(GaussNewtonMetric):
    """The Gauss-Newton matrix in PyTorch, on the Jacobian's device."""

    def gram(self, columns: Tensor) -> Tensor:
        """Return columnsᵀ columns' lower triangle, in strips: PyTorch has no symmetric product."""
        size = columns.shape[1]
        lower = columns.new_zeros(size, size)
        for start, end in pairwise(size * i // 4 for i in range(5)):
            lower[start:end, :end] = columns[:, start:end].T @ columns[:, :end]
        return lower

    def cholesky(self, matrix: Tensor, shift: float) -> Solve | None:
        """Return b ↦ (matrix + shift I)⁻¹b, or `None` if the factorisation fails."""
        shifted = matrix.clone()
        shifted.diagonal().add_(shift)
        lower, has_failed = torch.linalg.cholesky_ex(shifted)

        def solve(b: Tensor) -> Tensor:
            half = torch.linalg.solve_triangular(lower, b[:, None], upper=False)
            return torch.linalg.solve_triangular(lower.T, half, upper=True)[:, 0]

        return None if has_failed else solve
