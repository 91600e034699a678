"""The forms in which a Fisher matrix can be stored. Each divides the parameters into blocks."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from dualflat.networks.blocks import Block, DiagonalBlock, FullBlock, LowRankBlock, SampleSpaceBlock
from dualflat.networks.kronecker_layout import kronecker_blocks
from dualflat.networks.layers import Use, find_layers
from dualflat.networks.network import Network
from dualflat.numerics.errors import check_count, check_size


class Layout(NamedTuple):
    """The blocks that a structure gives one network."""

    blocks: list[Block]
    uses: list[Use]
    """The layers whose inputs and output gradients the blocks need."""


@dataclass(frozen=True)
class Structure(ABC):
    """A form of the Fisher matrix. It is hashable, so it can be a static argument under `jit`."""

    is_averaged: ClassVar[bool] = True
    """Whether an optimizer keeps a moving average of it. If not, each step uses its own batch's."""

    @abstractmethod
    def layout(self, network: Network) -> Layout:
        """Divide the network's parameters into blocks, or raise `SizeError` if they cannot fit."""


def _all_leaves(network: Network) -> tuple[int, ...]:
    return tuple(range(len(network.leaves)))


@dataclass(frozen=True)
class MatrixFree(Structure):
    """The exact Fisher matrix, applied through products with vectors and never formed.

    Each product is a forward and a backward pass over the batch. `solve` uses conjugate gradients,
    and needs damping if the matrix is singular. `diagonal` and `trace` take a product for each
    parameter.

    Examples:
        A linear regression with unit noise has the mean Fisher matrix XᵀX / n.

        >>> model = lambda w, x: dfl.Normal(x @ w, 1.0)
        >>> x = np.array([[2.0, 2.0], [0.0, 2.0]])
        >>> metric = dfl.fisher(model, np.zeros(2), x, structure=dfl.MatrixFree())
        >>> print(metric.mv(np.ones(2)))
        [4. 6.]
    """

    is_averaged: ClassVar = False

    def layout(self, network: Network) -> Layout:
        return Layout([], [])


@dataclass(frozen=True)
class Dense(Structure):
    """The exact Fisher matrix as one array, for at most 10,000 parameters.

    Examples:
        A linear regression with unit noise has the mean Fisher matrix XᵀX / n.

        >>> model = lambda w, x: dfl.Normal(x @ w, 1.0)
        >>> x = np.array([[2.0, 2.0], [0.0, 2.0]])
        >>> print(dfl.fisher(model, np.zeros(2), x, structure=dfl.Dense()).dense().round(6))
        [[2. 2.]
         [2. 4.]]
    """

    def layout(self, network: Network) -> Layout:
        remedy = "Use `MatrixFree` or `Kronecker`."
        check_size(network.size, network.size, "The dense Fisher matrix", remedy)
        return Layout([FullBlock(_all_leaves(network))], [])


@dataclass(frozen=True)
class SampleSpace(Structure):
    """The exact Fisher matrix as SᵀS, where S has a row for each value that the batch predicts.

    A solve factorises the smaller SSᵀ, so this suits many parameters and few examples.

    Examples:
        One example gives a matrix of rank 1, whose only eigenvalue is ‖x‖² = 1,000.

        >>> model = lambda w, x: dfl.Normal(x @ w, 1.0)
        >>> x = np.ones((1, 1000))
        >>> metric = dfl.fisher(model, np.zeros(1000), x, structure=dfl.SampleSpace())
        >>> print(f"{metric.trace():.1f}")
        1000.0
    """

    is_averaged: ClassVar = False

    def layout(self, network: Network) -> Layout:
        return Layout([SampleSpaceBlock(_all_leaves(network))], [])


@dataclass(frozen=True)
class Kronecker(Structure):
    """Kronecker-factored approximate curvature (K-FAC), with one block for each layer.

    A block is A ⊗ G, scaled to the exact block's trace. A is the second moment of the layer's
    inputs, and G is that of the gradients at its outputs. Dense layers, convolutions and embeddings
    are found without annotations, also if their weights are shared or they lie in a `scan`. Other
    parameters get diagonal blocks. `block_summary` shows which are which.

    Args:
        max_width: A wider factor is made block-diagonal. So is one that is wider than both 256 and
            four times the other factor. If that takes over eight blocks, only its diagonal is kept.

    Examples:
        It is exact for one linear layer with unit noise, whose mean Fisher matrix is XᵀX / n.

        >>> model = lambda w, x: dfl.Normal(x @ w, 1.0)
        >>> x = np.array([[2.0, 2.0], [0.0, 2.0]])
        >>> print(dfl.fisher(model, np.zeros(2), x, structure=dfl.Kronecker()).dense().round(6))
        [[2. 2.]
         [2. 4.]]
    """

    max_width: int = 1024

    def __post_init__(self) -> None:
        check_count(self.max_width, "max_width")

    def layout(self, network: Network) -> Layout:
        layers = find_layers(network)
        return Layout(kronecker_blocks(layers, network.leaves, self.max_width), layers.uses)


@dataclass(frozen=True)
class BlockDiagonal(Structure):
    """An exact dense block for each leaf of the parameters, and zeros between leaves.

    Examples:
        The two slopes are coupled, but their coupling with the intercept is dropped.

        >>> model = lambda p, x: dfl.Normal(x @ p[0] + p[1], 1.0)
        >>> x, params = np.array([[2.0, 2.0], [0.0, 2.0]]), (np.zeros(2), 0.0)
        >>> print(dfl.fisher(model, params, x, structure=dfl.BlockDiagonal()).dense().round(6))
        [[2. 2. 0.]
         [2. 4. 0.]
         [0. 0. 1.]]
    """

    def layout(self, network: Network) -> Layout:
        for name, leaf in zip(network.names, network.leaves, strict=True):
            check_size(leaf.size, leaf.size, f"The block of `{name}`", "Use `Kronecker`.")
        return Layout([FullBlock((i,)) for i in _all_leaves(network)], [])


@dataclass(frozen=True)
class LowRank(Structure):
    """The leading eigenpairs of the Fisher matrix, plus the diagonal of the remainder.

    Building it takes a singular value decomposition of all the examples' gradients. `solve` needs
    damping if the matrix is singular.

    Args:
        rank: How many eigenpairs are kept.

    Examples:
        The diagonal stays exact at any rank. Here it is the mean of each input's square.

        >>> model = lambda w, x: dfl.Normal(x @ w, 1.0)
        >>> x = np.array([[2.0, 2.0], [0.0, 2.0]])
        >>> print(dfl.fisher(model, np.zeros(2), x, structure=dfl.LowRank(1)).diagonal().round(6))
        [2. 4.]
    """

    rank: int = 16

    def __post_init__(self) -> None:
        check_count(self.rank, "rank")

    def layout(self, network: Network) -> Layout:
        return Layout([LowRankBlock(_all_leaves(network), self.rank)], [])


@dataclass(frozen=True)
class Diagonal(Structure):
    """The exact diagonal of the Fisher matrix, as elastic weight consolidation uses it.

    Examples:
        For a linear regression with unit noise, it is the mean of each input's square.

        >>> model = lambda w, x: dfl.Normal(x @ w, 1.0)
        >>> x = np.array([[2.0, 2.0], [0.0, 2.0]])
        >>> print(dfl.fisher(model, np.zeros(2), x, structure=dfl.Diagonal()).diagonal().round(6))
        [2. 4.]
    """

    def layout(self, network: Network) -> Layout:
        return Layout([DiagonalBlock((i,)) for i in _all_leaves(network)], [])
