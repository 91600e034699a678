"""Finding a network's layers, by running its trace and watching where each parameter goes.

The same run records the rows that each weight multiplies, and adds a nudge to the product. The
derivative with respect to that nudge is the other half of the weight's gradient.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from dualflat.distributions import Distribution
from dualflat.execution.equations import apply_equation, interpret, scan_parts
from dualflat.execution.primitives import Equation, Kind, Operation
from dualflat.networks.network import Network
from dualflat.networks.products import Product, as_product
from dualflat.networks.views import View, rearranged, steps_of


@dataclass
class Use:
    """One multiplication by a weight."""

    kind: str
    view: View
    shape: tuple[int, int, int]
    """The shape of the stack of matrices, with all the layers that scans run over."""
    nudge: jax.ShapeDtypeStruct
    """The shape of the perturbation of its result.

    The first axes are those of the scans around it.
    """
    scans: tuple[int, ...]
    """A number for each of those scans."""
    bias: int | None = None
    readers: int = 0
    """How many operations read the product. A bias only belongs to it if it is the only one."""

    def flat(self, rows: Array) -> Array:
        """Reshape from the nudge's axes to (stack, rows, ...).

        A scan's shared weight has more rows.
        """
        stacked = [*self.view.scans, len(self.scans)]
        rows = jnp.moveaxis(rows, stacked, range(len(stacked)))
        return rows.reshape(self.shape[0], -1, *rows.shape[len(self.scans) + 2 :])


class Layers(NamedTuple):
    uses: list[Use]
    others: dict[int, list[str]]
    """For each leaf, the operations that read it in any other way."""


class _Weight(NamedTuple):
    value: Array
    view: View
    gain: Array | None = None
    """A scalar that it has been multiplied by."""


class _Result(NamedTuple):
    """A product that a bias may yet be added to."""

    value: Array
    use: int
    columns: np.ndarray


class _Joined(NamedTuple):
    """Weights side by side, as some recurrent cells keep their gates."""

    value: Array
    parts: list[_Weight]
    axis: int


def find_layers(network: Network) -> Layers:
    run = _Run(network, [], None)
    jax.eval_shape(run, network.leaves, network.example)
    return Layers(run.uses, run.others)


def run_nudged(
    network: Network, uses: list[Use], nudges: list[Array], leaves: list[Array], example: PyTree
) -> tuple[Distribution, list[Array]]:
    """The prediction for one example, and the rows of each use."""
    run = _Run(network, uses, dict(enumerate(nudges)))
    return run(leaves, example), [use.flat(run.rows[i]) for i, use in enumerate(uses)]


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, _Weight | _Result | _Joined) else value


class _Run:
    def __init__(self, network: Network, known: list[Use], nudges: dict[int, Array] | None):
        self.network, self.known, self.nudges = network, known, nudges
        self.uses: list[Use] = []
        self.rows: dict[int, Array] = {}
        self.others: dict[int, list[str]] = defaultdict(list)
        self.scans: list[tuple[int, int]] = []  # The number and the length of each open scan.
        self.scan_count = 0

    def __call__(self, leaves: list[Array], example: PyTree) -> Distribution:
        function = self.network.function
        weights = [_Weight(leaf, View(i)) for i, leaf in enumerate(leaves)]
        inputs = [*weights, *jax.tree.leaves(example)]
        outputs = interpret(function.program.jaxpr, function.constants, inputs, self._rule)
        outputs = self._release(outputs, "output")
        return jax.tree.unflatten(function.program.output_structure, outputs)

    def _release(self, values: list[Any], operation: str) -> list[Any]:
        """Note that an operation reads these in a way that is not followed further."""
        for value in values:
            if isinstance(value, _Weight):
                self.others[value.view.leaf].append(operation)
            elif isinstance(value, _Joined):
                self._release(value.parts, operation)
            elif isinstance(value, _Result):
                self.uses[value.use].readers += 1
        return list(map(_plain, values))

    def _rule(self, equation: Equation, inputs: list[Any]) -> list[Any] | None:
        operands, operation = list(map(_plain, inputs)), Operation(equation)
        if all(a is b for a, b in zip(inputs, operands, strict=True)):
            return None
        if operation.is_a(Kind.SCAN):
            return self._scan(operation, inputs)
        if operation.is_a(Kind.DOT) and (split := _split_product(operation, inputs)) is not None:
            return interpret(*split, self._rule)
        results = apply_equation(equation, operands)
        if (followed := _follow(operation, inputs, results)) is not None:
            return followed

        for position, value in enumerate(inputs):
            is_weight = isinstance(value, _Weight)
            product = as_product(operation, operands, position) if is_weight else None
            if product is not None and (value.gain is None or product.kind != "embedding"):
                results = [self._tap(product, value, _plain(results[0]))]
                continue
            self._release([value], operation.name)
            if operation.is_a(Kind.ADD) and is_weight and isinstance(inputs[1 - position], _Result):
                self._offer_bias(value, inputs[1 - position])
        return results

    def _tap(self, product: Product, weight: _Weight, result: Array) -> _Result:
        index = len(self.uses)
        stack, size, out = product.shape
        numbers, lengths = (tuple(scan[i] for scan in self.scans) for i in (0, 1))
        shape = stack, product.rows.shape[1], out
        layers = math.prod(lengths[i] for i in weight.view.scans)
        nudge = jax.ShapeDtypeStruct(lengths + shape, result.dtype)
        view = weight.view.then(*product.to_matrix)
        self.uses.append(Use(product.kind, view, (layers * stack, size, out), nudge, numbers))
        self.rows[index] = product.rows if weight.gain is None else weight.gain * product.rows

        as_result = View(0).then(*product.to_result).of
        if self.nudges is not None:
            is_read = product.rows[..., None] >= 0 if product.kind == "embedding" else True
            result += as_result(is_read * self.nudges[index])
        columns = np.broadcast_to(np.arange(stack * out).reshape(stack, 1, out), shape)
        return _Result(result, index, as_result(columns))

    def _offer_bias(self, weight: _Weight, result: _Result) -> None:
        """Note a leaf as a use's bias, if its entries are added to the columns in their order."""
        use, leaf = self.uses[result.use], self.network.leaves[weight.view.leaf]
        is_fit = leaf.size == use.shape[0] * use.shape[2] and weight.view.scans == use.view.scans
        if is_fit and weight.gain is None and weight.value.ndim in (0, result.columns.ndim):
            added = weight.view.indices(leaf.shape)
            layers = math.prod(added.shape[: len(use.view.scans)])
            each = added.reshape(layers, *weight.value.shape)
            if all(
                (indices - i * (leaf.size // layers) == result.columns).all()
                for i, indices in enumerate(each)
            ):
                use.bias = weight.view.leaf

    def _scan(self, scan: Operation, inputs: list[Any]) -> list[Any]:
        body, constants, fixed, carried = scan_parts(scan)
        name, shared = scan.name, inputs[:fixed]
        first = inputs[fixed : fixed + carried]
        sliced = inputs[fixed + carried :]
        # Only weights are followed into a scan.
        shared, sliced = (
            [a if isinstance(a, _Weight) else self._release([a], name)[0] for a in operands]
            for operands in (shared, sliced)
        )
        number = self.scan_count
        count = len(self.uses)
        depth = len(self.scans)
        outer = self.nudges
        nudges = outer and {i: outer[i] for i, use in enumerate(self.known) if number in use.scans}

        def step(carry: list[Array], parts: tuple[list[Array], Any]) -> tuple[list[Array], Any]:
            del self.uses[count:]  # JAX may trace a body twice.
            self.scan_count = number + 1
            slices, self.nudges = parts
            tracked = [
                _Weight(part, whole.view._replace(scans=(*whole.view.scans, depth)), whole.gain)
                if isinstance(whole, _Weight)
                else part
                for part, whole in zip(slices, sliced, strict=True)
            ]
            outputs = self._release(
                interpret(body, constants, [*shared, *carry, *tracked], self._rule), name
            )
            rows = {i: self.rows[i] for i in range(count, len(self.uses))}
            return outputs[:carried], (outputs[carried:], rows)

        length, reverse = scan.length, scan.is_reversed
        self.scans.append((number, length))
        parts = list(map(_plain, sliced)), nudges
        last, (stacked, rows) = jax.lax.scan(
            step, self._release(first, name), parts, length, reverse
        )
        self.scans.pop()
        self.nudges = outer
        self.rows.update(rows)
        return [*last, *stacked]


def _follow(operation: Operation, inputs: list[Any], results: list[Array]) -> list[Any] | None:
    """The results with what is known of them, if the equation only rearranges or rescales."""
    first = inputs[0]
    if (steps := steps_of(operation)) is not None and not isinstance(first, _Joined):
        pairs = zip(results, steps, strict=True)
        if isinstance(first, _Result):
            return [_Result(r, first.use, rearranged(first.columns, step)) for r, step in pairs]
        return [_Weight(r, first.view.then(step), first.gain) for r, step in pairs]
    if operation.is_a(Kind.CONCATENATE) and all(isinstance(value, _Weight) for value in inputs):
        return [_Joined(results[0], inputs, operation.axis)]
    is_product, is_quotient = operation.is_a(Kind.MULTIPLY), operation.is_a(Kind.DIVIDE)
    for weight, other in [inputs, inputs[::-1]] if is_product else [inputs] * is_quotient:
        is_scalar = _plain(other) is other and jnp.ndim(other) == 0
        if isinstance(weight, _Weight) and weight.value.ndim and is_scalar:
            gain = 1 if weight.gain is None else weight.gain
            gain = gain * other if is_product else gain / other
            return [_Weight(results[0], weight.view, gain)]
    return None


def _split_product(dot: Operation, inputs: list[Any]) -> tuple[Any, list[Any], list[Any]] | None:
    """x @ [a, b] as [x @ a, x @ b]: a trace, its constants and its inputs."""
    (x, joined), (summed, batch) = inputs, dot.axes
    if not isinstance(joined, _Joined) or joined.axis in (*summed[1], *batch[1]):
        return None
    later = sum(i not in (*summed[1], *batch[1]) for i in range(joined.axis, joined.value.ndim))

    def products(x: Array, *parts: Array) -> Array:
        return jnp.concatenate([apply_equation(dot.equation, [x, a])[0] for a in parts], -later)

    trace = jax.make_jaxpr(products)(*map(_plain, [x, *joined.parts]))
    return trace.jaxpr, trace.consts, [x, *joined.parts]
