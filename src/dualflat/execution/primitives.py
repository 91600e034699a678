"""The table of JAX's primitives: what each does, and which parameters it may have.

An analysis of a jaxpr wraps each equation in an `Operation`, and asks what `Kind` it is. For
example, `c = mul a b` is `MULTIPLY`, `ELEMENTWISE` and `KEEPING_ZEROS`, among others. So JAX's
names for primitives and parameters appear only here and in `rules`, and a new version of JAX
changes only these files.

An equation with a primitive, a parameter or a value that the table does not list is `Kind.UNKNOWN`.
XLA runs it, and each analysis assumes the worst of it.
"""

from collections.abc import Callable
from enum import IntEnum, auto
from functools import lru_cache
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive, primitives
from jax.lax import AccuracyMode, GatherScatterMode, Tolerance

Equation = Any  # JAX's own type does not say that its variables have shapes.


class Kind(IntEnum):
    """A property of an operation that some analysis asks about. Most operations have several."""

    UNKNOWN = auto()
    """The table does not describe the operation in full."""

    ELEMENTWISE = auto()
    """Each entry of the result comes from the same entry of each operand."""
    MOVING = auto()
    """The results hold entries of the operands, from places that do not depend on any value."""
    RESHAPING = auto()
    """The operation repeats or regroups the entries of its one operand."""
    REORDERING = auto()
    """The operation selects, reorders or combines entries along an axis."""
    IDENTITY = auto()
    """Each result has the value of its operand."""
    VIEW = auto()
    """NumPy does the operation without copying."""
    LINEAR = auto()
    """The operation is elementwise, and can be linear in an operand, as it is in a JVP."""
    ARITHMETIC = auto()
    """The operation is basic arithmetic, in which an operand of 0 or ∞ can fix the result."""
    KEEPING_ZEROS = auto()
    """The result is 0 wherever an operand is, or infinite if it is a negative power."""
    SINGULAR = auto()
    """The function's slope is infinite somewhere."""
    SATURATING = auto()
    """The function's slope underflows to 0 far from the origin."""
    HEEDING_SIGNS = auto()
    """The operation compares, clamps or wraps, which suggests that negative inputs are expected."""
    READING_BITS = auto()
    """The operation's meaning depends on the width of an integer operand."""
    TRUNCATING = auto()
    """The operation drops the fraction if its result is an integer."""
    PRODUCT = auto()
    """The operation multiplies operands, or one by itself, so that integers may overflow."""
    RANDOM = auto()
    """The operation draws random bits."""
    SLOW = auto()
    """On NumPy the operation takes as long as about 15 additions."""

    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    POWER = auto()
    INTEGER_POWER = auto()
    AND = auto()
    OR = auto()
    SELECT = auto()
    CONVERT = auto()
    STOP_GRADIENT = auto()
    PLACE = auto()
    """The operation only says on which devices its operand should lie."""

    RESHAPE = auto()
    BROADCAST = auto()
    TRANSPOSE = auto()
    REVERSE = auto()
    SLICE = auto()
    SPLIT = auto()
    CONCATENATE = auto()
    PAD = auto()
    SORT = auto()

    REDUCTION = auto()
    SUM = auto()
    SUM_OVER_BATCH = auto()
    """The operation sums along an axis that `vmap` has named."""
    DOT = auto()
    CONVOLUTION = auto()

    READ = auto()
    """The operation reads its first operand at the indices that the others hold."""
    WRITE = auto()
    """The operation changes its first operand at the indices that others hold."""
    GATHER = auto()
    SCATTER = auto()
    ACCUMULATE = auto()
    """The operation is a scatter that adds its updates, or subtracts them."""

    CALL = auto()
    """The operation's results are those of an inner jaxpr."""
    TRANSPARENT = auto()
    """The operation is a call with no custom rule, so inlining it keeps its derivatives."""
    JIT = auto()
    FORWARD_RULE = auto()
    """The operation calls a `custom_jvp` function."""
    REVERSE_RULE = auto()
    """The operation calls a `custom_vjp` function."""
    LINEAR_SOLVE = auto()
    COND = auto()
    SCAN = auto()
    WHILE = auto()


class _Row(NamedTuple):
    """The table's entry for one primitive."""

    kinds: frozenset[Kind]
    parameters: frozenset[str]
    aliases: dict[str, str]
    """This maps the name under which analyses read a parameter to JAX's name for it."""
    tests: tuple[tuple[str, Callable[[Any], bool]], ...]
    """Each pair names a parameter, and tests whether its value is one that we understand."""


TABLE: dict[str, _Row] = {}


def _add(names: str, *kinds: Kind, may_have: str = "", **aliases: str) -> None:
    """Enter primitives into the table.

    Args:
        names: JAX's names for them, separated by spaces.
        *kinds: What they do.
        may_have: The parameters that are harmless, and that no analysis reads.
        **aliases: The parameters that analyses read, as `our_name="jax_name"`.
    """
    parameters = frozenset([*aliases.values(), *may_have.split()])
    tests = tuple((name, test) for name, test in _UNDERSTOOD.items() if name in parameters)
    TABLE.update(dict.fromkeys(names.split(), _Row(frozenset(kinds), parameters, aliases, tests)))


_MODES = GatherScatterMode.CLIP, GatherScatterMode.FILL_OR_DROP, GatherScatterMode.PROMISE_IN_BOUNDS
_UNDERSTOOD: dict[str, Callable[[Any], bool]] = {
    "accuracy": lambda value: isinstance(value, AccuracyMode | Tolerance | None),
    "compiler_options_kvs": lambda value: not value,
    "mode": lambda value: value in _MODES,
    "out_dtype": lambda value: value is None,
}

# fmt: off
_K, _EACH = Kind, Kind.ELEMENTWISE
_add("add add_any", _K.ADD, _EACH, _K.LINEAR, _K.ARITHMETIC)
_add("sub", _K.SUBTRACT, _EACH, _K.LINEAR, _K.ARITHMETIC)
_add("mul", _K.MULTIPLY, _EACH, _K.LINEAR, _K.ARITHMETIC, _K.PRODUCT, _K.KEEPING_ZEROS,
     may_have="out_dtype")
_add("div", _K.DIVIDE, _EACH, _K.LINEAR, _K.ARITHMETIC, _K.TRUNCATING)
_add("neg", _EACH, _K.LINEAR, _K.ARITHMETIC, _K.KEEPING_ZEROS)
_add("abs", _EACH, _K.ARITHMETIC, _K.KEEPING_ZEROS, may_have="accuracy")
_add("log1p", _EACH, _K.ARITHMETIC, may_have="accuracy")
_add("square", _EACH, _K.ARITHMETIC, _K.PRODUCT, _K.KEEPING_ZEROS)
_add("integer_pow", _K.INTEGER_POWER, _EACH, _K.ARITHMETIC, _K.PRODUCT, _K.KEEPING_ZEROS,
     exponent="y")
_add("pow", _K.POWER, _EACH, _K.SINGULAR)
_add("cbrt log log2 rsqrt sqrt", _EACH, _K.SINGULAR, may_have="accuracy")
_add("erf erfc exp exp2 expm1 logistic tanh", _EACH, _K.SATURATING, may_have="accuracy")
_add("acos acosh asin asinh atan atan2 atanh cos cosh sin sinh tan", _EACH, may_have="accuracy")
_add("acospi asinpi atan2pi atanpi cospi sinpi tanpi exp2m1 log2p1 fma fmuladd", _EACH)
_add("bessel_i0e bessel_i1e erf_inv igamma igamma_grad_a igammac zeta", _EACH)
_add("ceil floor is_finite nextafter one_minus_square", _EACH)
_add("polynomial", _EACH, may_have="unroll")
_add("regularized_incomplete_beta xor shift_right_arithmetic", _EACH)
_add("digamma lgamma polygamma", _EACH, _K.SLOW)
_add("complex conj imag real", _EACH, may_have="input_dtype")
_add("round", _EACH, may_have="rounding_method")
_add("reduce_precision", _EACH, may_have="exponent_bits mantissa_bits")
_add("clamp eq eq_to ge gt le le_to lt lt_to max ne rem sign", _EACH, _K.HEEDING_SIGNS)
_add("min", _EACH)
_add("and", _K.AND, _EACH)
_add("or", _K.OR, _EACH)
_add("clz mulhi not population_count shift_left shift_right_logical", _EACH, _K.READING_BITS)
_add("bitcast_convert_type", _K.READING_BITS, may_have="new_dtype")
_add("select_n", _K.SELECT, _EACH, _K.LINEAR)
_add("convert_element_type", _K.CONVERT, _EACH, _K.LINEAR, _K.TRUNCATING,
     dtype="new_dtype", may_have="sharding weak_type")
_add("stop_gradient", _K.STOP_GRADIENT, _K.IDENTITY, _EACH)
_add("copy name", _K.IDENTITY, _K.MOVING, _K.LINEAR, may_have="name")
_add("optimization_barrier stage", _K.IDENTITY)
_add("device_put", _K.PLACE, _K.IDENTITY, devices="devices", may_have="copy_semantics srcs")
_add("sharding_constraint", _K.PLACE, _K.IDENTITY,
     devices="sharding", may_have="context_mesh layout unconstrained_dims")
_add("reshard", _K.PLACE, _K.IDENTITY,
     devices="dst_sharding", may_have="concrete_mesh reduction_order")

_add("reshape", _K.RESHAPE, _K.RESHAPING, _K.MOVING, _K.VIEW,
     order="dimensions", may_have="new_sizes sharding")
_add("squeeze", _K.RESHAPING, _K.MOVING, _K.VIEW, may_have="dimensions")
_add("broadcast_in_dim", _K.BROADCAST, _K.RESHAPING, _K.MOVING, _K.VIEW,
     axes="broadcast_dimensions", may_have="shape sharding")
_add("transpose", _K.TRANSPOSE, _K.MOVING, _K.VIEW, order="permutation")
_add("rev", _K.REVERSE, _K.MOVING, _K.REORDERING, _K.VIEW, axes="dimensions")
_add("slice", _K.SLICE, _K.MOVING, _K.REORDERING, _K.VIEW,
     starts="start_indices", stops="limit_indices", strides="strides")
_add("split", _K.SPLIT, _K.MOVING, _K.REORDERING, _K.VIEW, axis="axis", sizes="sizes")
_add("concatenate", _K.CONCATENATE, _K.MOVING, _K.REORDERING, axis="dimension")
_add("pad", _K.PAD, _K.MOVING, _K.REORDERING, padding="padding_config")
_add("stack tile", _K.MOVING, may_have="axis reps")
_add("unstack", _K.MOVING, _K.REORDERING, may_have="axis")
_add("sort", _K.SORT, _K.REORDERING, _K.SLOW,
     axis="dimension", keys="num_keys", may_have="is_stable")
_add("top_k", _K.REORDERING, may_have="axis is_stable k")
_add("empty empty2 iota", may_have="dimension dtype memory_space out_sharding shape sharding")
_add("platform_index", may_have="platforms")

_add("reduce_sum", _K.SUM, _K.REDUCTION, _K.REORDERING, axes="axes", may_have="out_sharding")
_add("psum", _K.SUM_OVER_BATCH, axes="axes", may_have="axis_index_groups")
_add("reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_xor",
     _K.REDUCTION, _K.REORDERING, axes="axes", may_have="out_sharding")
_add("argmax argmin", may_have="axes index_dtype")
_add("cumlogsumexp cummax cummin cumprod cumsum", may_have="axis reverse")
_add("reduce_window_max reduce_window_min reduce_window_sum", _K.REORDERING,
     may_have="base_dilation padding window_dilation window_dimensions window_strides")
_add("dot_general", _K.DOT, _K.PRODUCT, _K.REORDERING,
     axes="dimension_numbers", precision="precision",
     may_have="out_sharding preferred_element_type")
_add("conv_general_dilated", _K.CONVOLUTION,
     axes="dimension_numbers", strides="window_strides", padding="padding",
     input_dilation="lhs_dilation", kernel_dilation="rhs_dilation",
     feature_groups="feature_group_count", batch_groups="batch_group_count",
     may_have="out_sharding precision preferred_element_type")
_add("bcoo_dot_general bcoo_todense bcsr_dot_general bcsr_todense", _K.REORDERING,
     may_have="dimension_numbers lhs_spinfo preferred_element_type spinfo")
_add("fft", may_have="fft_lengths fft_type")

_add("cholesky lu", _K.SLOW)
_add("eigh svd", _K.SLOW,
     may_have="algorithm compute_uv full_matrices lower sort_eigenvalues subset_by_index")
_add("qr", _K.SLOW, may_have="full_matrices pivoting use_magma")
_add("triangular_solve", _K.SLOW, may_have="conjugate_a left_side lower transpose_a unit_diagonal")
_add("lu_pivots_to_permutation", may_have="permutation_size")

_HINTS = "indices_are_sorted out_sharding unique_indices"
_SCATTER = {"axes": "dimension_numbers", "mode": "mode", "combiner": "update_jaxpr",
            "may_have": f"{_HINTS} update_consts"}
_add("dynamic_slice", _K.READ, _K.REORDERING, sizes="slice_sizes")
_add("gather", _K.GATHER, _K.READ, _K.REORDERING, _K.SLOW,
     axes="dimension_numbers", sizes="slice_sizes", mode="mode", fill="fill_value", may_have=_HINTS)
_add("dynamic_update_slice", _K.WRITE, _K.REORDERING)
_add("scatter scatter-max scatter-min scatter-mul",
     _K.SCATTER, _K.WRITE, _K.REORDERING, _K.SLOW, **_SCATTER)
_add("scatter-add scatter-sub",
     _K.ACCUMULATE, _K.SCATTER, _K.WRITE, _K.REORDERING, _K.SLOW, **_SCATTER)

_add("random_seed random_unwrap random_wrap", may_have="impl")
_add("random_bits random_fold_in random_split", _K.RANDOM,
     may_have="bit_width num_streams out_sharding shape")
_add("random_gamma", _K.RANDOM, may_have="log_space out_sharding")

_add("jit", _K.JIT, _K.CALL, _K.TRANSPARENT, body="jaxpr", label="name",
     may_have="compiler_options_kvs ctx_mesh donated_invars in_layouts in_shardings inline "
              "keep_unused out_layouts out_shardings")
_add("remat2", _K.CALL, _K.TRANSPARENT, body="jaxpr", may_have="differentiated policy prevent_cse")
_add("closed_call eval_jaxpr", _K.CALL, _K.TRANSPARENT, body="call_jaxpr")
_add("custom_jvp_call", _K.FORWARD_RULE, _K.CALL, body="call_jaxpr",
     constants="num_consts", takes_zeros="symbolic_zeros", may_have="jvp_jaxpr_fun")
_add("custom_vjp_call", _K.REVERSE_RULE, _K.CALL, body="call_jaxpr",
     constants="num_consts", takes_zeros="symbolic_zeros", may_have="bwd fwd_jaxpr_thunk out_trees")
_add("custom_vmap_call", _K.CALL, body="call", may_have="in_tree out_tree rule")
_add("custom_linear_solve", _K.LINEAR_SOLVE, _K.CALL, bodies="jaxprs", constants="const_lengths")
_add("cond", _K.COND, branches="branches", may_have="branches_platforms")
_add("scan", _K.SCAN, body="jaxpr", length="length", is_reversed="reverse",
     may_have="ft_in ft_out num_carry num_consts unroll")
_add("while", _K.WHILE, condition="cond_jaxpr", body="body_jaxpr",
     condition_constants="cond_nconsts", body_constants="body_nconsts")
_add("pure_callback", _K.READING_BITS, may_have="callback result_avals sharding vmap_method")

# Equinox's, which `error_if` and the loops of Diffrax use. None of them reads at an index.
_add("unvmap_all unvmap_any unvmap_max")
_add("nonbatchable nondifferentiable_backward nontraceable", _K.IDENTITY,
     may_have="allow_constant_across_batch msg name symbolic")
_add("select_if_vmap")

MODULAR_FUNCTIONS = {"divmod", "floor_divide", "remainder"}
"""These functions of `jax.numpy` appear in a jaxpr as `jit` calls with these labels."""

_PLAIN_SETTINGS = {
    "abstract_mesh_context_manager=AbstractMesh((), axis_types=())",
    "compute_on_context_manager=None", "jax_allow_f16_reductions=True",
    "jax_no_collectives=frozenset()", "jax_partitioning=False",
    "jax_remove_size_one_mesh_axis_from_type=False", "jax_threefry_partitionable=True",
    "jax_to_pallas=False", "layout_tracing_mode=LayoutMode.AUTO", "xla_metadata=None",
}
"""JAX's default settings, as the `repr` of an equation's context prints them."""
_RANDOM_SETTINGS = {"jax_threefry_partitionable=False"}
"""These settings change only how random bits are drawn."""
# fmt: on

_NO_ROW = _Row(frozenset([Kind.UNKNOWN]), frozenset(), {}, ())
_JAX_PRIMITIVES = {
    value.name: value
    for value in [*vars(primitives).values(), *vars(jax.lax).values()]
    if isinstance(value, Primitive)
}


class Operation:
    """An equation of a jaxpr, as the table describes it.

    Its parameters are attributes under the table's aliases, as in `Operation(equation).axes`.
    """

    __slots__ = ("_row", "equation", "kinds")

    def __init__(self, equation: Equation) -> None:
        primitive, parameters = equation.primitive, equation.params
        # Another library may define a primitive under one of JAX's names.
        is_impostor = _JAX_PRIMITIVES.get(primitive.name, primitive) is not primitive
        row = _NO_ROW if is_impostor else TABLE.get(primitive.name, _NO_ROW)
        self.equation, self._row, self.kinds = equation, row, row.kinds
        if parameters and not _understands(row, parameters):
            self.kinds = _NO_ROW.kinds

    def __getattr__(self, alias: str) -> Any:
        return self.equation.params[self._row.aliases[alias]]

    def is_a(self, *kinds: Kind) -> bool:
        """Return whether the operation is of any of these kinds."""
        return not self.kinds.isdisjoint(kinds)

    @property
    def name(self) -> str:
        """Return the primitive's name, for a message or to look up its NumPy rule."""
        return self.equation.primitive.name

    @property
    def keeps_order(self) -> bool:
        """Return whether the result has exactly the operand's entries, in the same order."""
        if self.is_a(Kind.RESHAPE):
            return self.order is None or list(self.order) == sorted(self.order)
        if self.is_a(Kind.BROADCAST):
            is_same_size = self.equation.invars[0].aval.size == self.equation.outvars[0].aval.size
            return is_same_size and list(self.axes) == sorted(self.axes)
        return self.is_a(Kind.RESHAPING)

    def at_face_value(self) -> "Operation":
        """Return the operation with its primitive's usual kinds, even if a parameter is unknown.

        A gather with an unknown parameter is then both `UNKNOWN` and `GATHER`. A safety check uses
        this to look for a gather's usual faults as well as assuming the worst.
        """
        if self.kinds is self._row.kinds:
            return self
        operation = Operation(self.equation)
        operation.kinds = self._row.kinds | self.kinds
        return operation

    def changed(self, **parameters: object) -> Equation:
        """Return the equation with new values for some parameters, given by their aliases."""
        renamed = {self._row.aliases[alias]: value for alias, value in parameters.items()}
        return self.equation.replace(params=self.equation.params | renamed)

    @property
    def has_plain_context(self) -> bool:
        """Return whether it was traced under no JAX setting that could change its result.

        Only the NumPy interpreter needs this, since JAX restores an equation's settings itself.
        """
        unusual = _unusual_settings(self.equation.ctx)
        return not unusual or (unusual <= _RANDOM_SETTINGS and not self.is_a(Kind.RANDOM))


def _understands(row: _Row, parameters: dict[str, object]) -> bool:
    """Return whether the table's row covers all these parameters and their values."""
    if not row.parameters.issuperset(parameters):
        return False
    return not row.tests or all(test(parameters.get(name)) for name, test in row.tests)


@lru_cache(64)
def _unusual_settings(context: object) -> frozenset[str]:
    """Return the settings of an equation's context that are not JAX's defaults.

    A context lists all of its settings only in its `repr`, as `Name(a=1, b=2)`.
    """
    listed = repr(context).partition("(")[2].removesuffix(")")
    for setting in _PLAIN_SETTINGS:
        listed = listed.replace(setting, "")
    return frozenset(filter(None, listed.split(", ")))
