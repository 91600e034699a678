"""Finding the layers of any JAX model, by interpreting its jaxpr and following each parameter.

K-FAC needs two things of each layer: its inputs, and the gradient at its outputs. The interpreter
records the inputs, and adds a perturbation of zeros to the outputs. The derivative with respect to
that perturbation is then the gradient at the outputs.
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
from dualflat.networks.views import View, as_rearrangements


@dataclass
class Use:
    """One place where the model multiplies by a weight. A shared weight has several."""

    kind: str
    """The kind of layer: "dense", "convolution" or "embedding"."""
    view: View
    """How the leaf is rearranged into the matrix."""
    shape: tuple[int, int, int]
    """The shape (stack, in, out). `stack` counts the layers that a scan or a `vmap` runs over."""
    perturbation: jax.ShapeDtypeStruct
    """The shape of its outputs: the length of each enclosing scan, then (stack, rows, out)."""
    scans: tuple[int, ...]
    """The serial number of each enclosing scan."""
    bias: int | None = None
    """The leaf that is added to the outputs as a bias, if there is one."""
    readers: int = 0
    """How many operations read the outputs. A bias joins the weight's block only if that is 1."""

    def by_layer(self, rows: Array) -> Array:
        """Reshape inputs or outputs from (*scans, stack, rows, ...) to (stack, rows, ...).

        A scan over stacked weights joins the stack. A scan that reuses one weight adds rows.
        """
        stacked = [*self.view.scans, len(self.scans)]
        rows = jnp.moveaxis(rows, stacked, range(len(stacked)))
        return rows.reshape(self.shape[0], -1, *rows.shape[len(self.scans) + 2 :])


class Layers(NamedTuple):
    """How a model reads its parameters."""

    uses: list[Use]
    other_reads: dict[int, list[str]]
    """For each leaf, the names of the operations that read it other than as a layer's weight."""


# While the jaxpr is interpreted, three kinds of array are wrapped with what is known about them.


class _Weight(NamedTuple):
    """A parameter, which so far has only been rearranged or multiplied by a scalar."""

    value: Array
    view: View
    scalar: Array | None = None
    """The scalar that it has been multiplied by, if any."""


class _LayerOutput(NamedTuple):
    """The outputs of a layer, to which a bias may yet be added."""

    value: Array
    use: int
    """The layer's position in the list of uses."""
    columns: np.ndarray
    """For each entry, the flat index in (stack, out) of the matrix's column that produced it."""


class _JoinedWeights(NamedTuple):
    """Weights that were concatenated along `axis`, as the gates of some recurrent cells are."""

    value: Array
    parts: list[_Weight]
    axis: int


def _unwrap(value: Any) -> Any:
    return value.value if isinstance(value, _Weight | _LayerOutput | _JoinedWeights) else value


def find_layers(network: Network) -> Layers:
    """Find every use of every trained leaf. Only shapes are traced, and nothing is computed."""
    interpreter = _LayerInterpreter(network, [], None)
    jax.eval_shape(interpreter, network.leaves, network.example)
    return Layers(interpreter.uses, interpreter.other_reads)


def run_perturbed(
    network: Network,
    uses: list[Use],
    perturbations: list[Array],
    leaves: list[Array],
    example: PyTree,
) -> tuple[Distribution, list[Array]]:
    """Run the model on one example, with a perturbation added to the outputs of each use.

    Return the prediction, and the inputs of each use in the shape (stack, rows, ...).
    """
    interpreter = _LayerInterpreter(network, uses, dict(enumerate(perturbations)))
    prediction = interpreter(leaves, example)
    return prediction, [use.by_layer(interpreter.inputs[i]) for i, use in enumerate(uses)]


class _LayerInterpreter:
    """One run of the model that records its layers. Every run meets them in the same order.

    The first run has no `perturbations`. Later ones are given the uses that it found as `known`.
    """

    def __init__(self, network: Network, known: list[Use], perturbations: dict[int, Array] | None):
        self.network, self.known, self.perturbations = network, known, perturbations
        self.uses: list[Use] = []
        self.inputs: dict[int, Array] = {}  # The input rows of each use.
        self.other_reads: dict[int, list[str]] = defaultdict(list)
        self.open_scans: list[tuple[int, int]] = []  # The serial number and the length of each.
        self.scan_count = 0

    def __call__(self, leaves: list[Array], example: PyTree) -> Distribution:
        function = self.network.function
        weights = [_Weight(leaf, View(i)) for i, leaf in enumerate(leaves)]
        inputs = [*weights, *jax.tree.leaves(example)]
        outputs = interpret(function.program.jaxpr, function.constants, inputs, self._evaluate)
        return jax.tree.unflatten(function.program.output_structure, self._read(outputs, "output"))

    def _evaluate(self, equation: Equation, inputs: list[Any]) -> list[Any] | None:
        """Evaluate one operation. `None` leaves it to `interpret`, if no input is wrapped."""
        operands, operation = list(map(_unwrap, inputs)), Operation(equation)
        if all(a is b for a, b in zip(inputs, operands, strict=True)):
            return None
        if operation.is_a(Kind.SCAN):
            return self._scan(operation, inputs)
        if operation.is_a(Kind.DOT) and (split := _split_product(operation, inputs)) is not None:
            return interpret(*split, self._evaluate)
        results = apply_equation(equation, operands)
        if (wrapped := _rewrap(operation, inputs, results)) is not None:
            return wrapped

        for position, value in enumerate(inputs):
            is_weight = isinstance(value, _Weight)
            product = as_product(operation, operands, position) if is_weight else None
            # An embedding's inputs are indices, which cannot absorb the weight's scalar.
            if product is not None and (value.scalar is None or product.kind != "embedding"):
                results = [self._record_use(product, value, _unwrap(results[0]))]
                continue
            self._read([value], operation.name)
            is_added = is_weight and operation.is_a(Kind.ADD)
            if is_added and isinstance(other := inputs[1 - position], _LayerOutput):
                self._record_bias(value, other)
        return results

    def _read(self, values: list[Any], operation: str) -> list[Any]:
        """Unwrap values, and record that an operation which cannot be followed has read them."""
        for value in values:
            if isinstance(value, _Weight):
                self.other_reads[value.view.leaf].append(operation)
            elif isinstance(value, _JoinedWeights):
                self._read(value.parts, operation)
            elif isinstance(value, _LayerOutput):
                self.uses[value.use].readers += 1
        return list(map(_unwrap, values))

    def _record_use(self, product: Product, weight: _Weight, outputs: Array) -> _LayerOutput:
        """Record a layer and its inputs, and add its perturbation to its outputs."""
        index, (stack, fan_in, fan_out) = len(self.uses), product.shape
        scans, lengths = (tuple(scan[i] for scan in self.open_scans) for i in (0, 1))
        output_shape = stack, product.rows.shape[1], fan_out
        perturbation = jax.ShapeDtypeStruct(lengths + output_shape, outputs.dtype)
        layers = stack * math.prod(lengths[depth] for depth in weight.view.scans)
        view = weight.view.then(*product.to_matrix)
        self.uses.append(Use(product.kind, view, (layers, fan_in, fan_out), perturbation, scans))
        self.inputs[index] = product.rows if weight.scalar is None else weight.scalar * product.rows

        to_result = View(0).then(*product.to_result).apply
        if self.perturbations is not None:
            was_read = product.rows[..., None] >= 0 if product.kind == "embedding" else True
            outputs += to_result(was_read * self.perturbations[index])
        columns = np.arange(stack * fan_out).reshape(stack, 1, fan_out)
        return _LayerOutput(outputs, index, to_result(np.broadcast_to(columns, output_shape)))

    def _record_bias(self, added: _Weight, outputs: _LayerOutput) -> None:
        """Record a leaf as a layer's bias, if its entry j is added to the outputs of column j."""
        use, leaf = self.uses[outputs.use], self.network.leaves[added.view.leaf]
        matches = leaf.size == use.shape[0] * use.shape[2] and added.view.scans == use.view.scans
        if not (matches and added.scalar is None and added.value.ndim in (0, outputs.columns.ndim)):
            return
        indices = added.view.indices(leaf.shape)
        layers = math.prod(indices.shape[: len(use.view.scans)])
        by_layer = enumerate(indices.reshape(layers, *added.value.shape))
        if all((part - i * (leaf.size // layers) == outputs.columns).all() for i, part in by_layer):
            use.bias = added.view.leaf

    def _scan(self, scan: Operation, inputs: list[Any]) -> list[Any]:
        """Rebuild a `scan`, whose body then takes in perturbations and puts out layers' inputs."""
        body, constants, shared_count, carry_count = scan_parts(scan)
        end = shared_count + carry_count
        first_carry = self._read(inputs[shared_count:end], scan.name)
        shared, sliced = (  # Only weights are followed into the body.
            [a if isinstance(a, _Weight) else self._read([a], scan.name)[0] for a in operands]
            for operands in (inputs[:shared_count], inputs[end:])
        )
        number, first_use, depth = self.scan_count, len(self.uses), len(self.open_scans)
        outer = self.perturbations
        inner = outer and {i: outer[i] for i, use in enumerate(self.known) if number in use.scans}

        def step(carry: list[Array], xs: tuple[list[Array], Any]) -> tuple[list[Array], Any]:
            del self.uses[first_use:]  # JAX may trace a body twice.
            self.scan_count = number + 1
            slices, self.perturbations = xs
            wrapped = [
                _Weight(part, whole.view._replace(scans=(*whole.view.scans, depth)), whole.scalar)
                if isinstance(whole, _Weight)
                else part
                for part, whole in zip(slices, sliced, strict=True)
            ]
            outputs = interpret(body, constants, [*shared, *carry, *wrapped], self._evaluate)
            outputs = self._read(outputs, scan.name)
            layer_inputs = {i: self.inputs[i] for i in range(first_use, len(self.uses))}
            return outputs[:carry_count], (outputs[carry_count:], layer_inputs)

        self.open_scans.append((number, scan.length))
        xs = list(map(_unwrap, sliced)), inner
        carry, (ys, stacked) = jax.lax.scan(step, first_carry, xs, scan.length, scan.is_reversed)
        self.open_scans.pop()
        self.perturbations = outer
        self.inputs.update(stacked)
        return [*carry, *ys]


def _rewrap(operation: Operation, inputs: list[Any], results: list[Array]) -> list[Any] | None:
    """Wrap the results if the operation only rearranges, joins or rescales. Else return `None`."""
    first = inputs[0]
    steps = as_rearrangements(operation)
    if steps is not None and not isinstance(first, _JoinedWeights):
        pairs = zip(results, steps, strict=True)
        if isinstance(first, _LayerOutput):
            return [_LayerOutput(r, first.use, step.apply(first.columns)) for r, step in pairs]
        return [_Weight(r, first.view.then(step), first.scalar) for r, step in pairs]
    if operation.is_a(Kind.CONCATENATE) and all(isinstance(value, _Weight) for value in inputs):
        return [_JoinedWeights(results[0], inputs, operation.axis)]
    if operation.is_a(Kind.MULTIPLY, Kind.DIVIDE):
        is_product = operation.is_a(Kind.MULTIPLY)
        weight, other = inputs[::-1] if is_product and not isinstance(first, _Weight) else inputs
        is_scalar = _unwrap(other) is other and jnp.ndim(other) == 0
        if isinstance(weight, _Weight) and weight.value.ndim and is_scalar:
            scalar = 1 if weight.scalar is None else weight.scalar
            scalar = scalar * other if is_product else scalar / other
            return [_Weight(results[0], weight.view, scalar)]
    return None


def _split_product(dot: Operation, inputs: list[Any]) -> tuple[Any, list[Any], list[Any]] | None:
    """Rewrite x @ [a, b] as [x @ a, x @ b], so that each of the joined weights is a layer.

    Return a jaxpr with its constants and inputs, or `None` for any other product.
    """
    (x, joined), (summed, batch) = inputs, dot.axes
    if not isinstance(joined, _JoinedWeights) or joined.axis in (*summed[1], *batch[1]):
        return None
    # The result ends with the weight's free axes, so the joined one is found by counting back.
    axis = -sum(i not in (*summed[1], *batch[1]) for i in range(joined.axis, joined.value.ndim))

    def products(x: Array, *parts: Array) -> Array:
        return jnp.concatenate([apply_equation(dot.equation, [x, a])[0] for a in parts], axis)

    trace = jax.make_jaxpr(products)(*map(_unwrap, [x, *joined.parts]))
    return trace.jaxpr, trace.consts, [x, *joined.parts]
