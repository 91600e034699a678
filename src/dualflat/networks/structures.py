"""The forms in which a Fisher matrix can be held. Each cuts the parameters into blocks."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from dualflat.networks.blocks import Block, DiagonalBlock, FullBlock, LowRankBlock, RootBlock
from dualflat.networks.kronecker import kronecker_blocks
from dualflat.networks.layers import Use, find_layers
from dualflat.networks.network import Network
from dualflat.numerics.errors import check_count, check_size


class Layout(NamedTuple):
    blocks: list[Block]
    uses: list[Use]
    """The uses of weights that the blocks refer to."""


@dataclass(frozen=True)
class Structure(ABC):
    is_averaged: ClassVar[bool] = True
    """Whether an optimizer averages it over steps. If not, it solves with each batch's own."""

    @abstractmethod
    def layout(self, network: Network) -> Layout: ...


def _all(network: Network) -> tuple[int, ...]:
    return tuple(range(len(network.leaves)))


@dataclass(frozen=True)
class Dense(Structure):
    """The whole matrix."""

    def layout(self, network: Network) -> Layout:
        check_size(
            network.size,
            network.size,
            "The dense Fisher matrix",
            "Use `MatrixFree` or `Kronecker`.",
        )
        return Layout([FullBlock(_all(network))], [])


@dataclass(frozen=True)
class BlockDiagonal(Structure):
    """A dense block for each leaf of the parameters."""

    def layout(self, network: Network) -> Layout:
        for name, leaf in zip(network.names, network.leaves, strict=True):
            check_size(leaf.size, leaf.size, f"The block of `{name}`", "Use `Kronecker`.")
        return Layout([FullBlock((i,)) for i in _all(network)], [])


@dataclass(frozen=True)
class Diagonal(Structure):
    """The diagonal."""

    def layout(self, network: Network) -> Layout:
        return Layout([DiagonalBlock((i,)) for i in _all(network)], [])


@dataclass(frozen=True)
class LowRank(Structure):
    """The `rank` leading eigenpairs, plus the diagonal of what they leave."""

    rank: int = 16

    def __post_init__(self) -> None:
        check_count(self.rank, "rank")

    def layout(self, network: Network) -> Layout:
        return Layout([LowRankBlock(_all(network), self.rank)], [])


@dataclass(frozen=True)
class Kronecker(Structure):
    """For each weight matrix, its inputs' second moment ⊗ that of its outputs' scores (K-FAC).

    A side wider than `max_width` is cut into pieces, or made diagonal. Other leaves are diagonal.
    """

    max_width: int = 1024

    def __post_init__(self) -> None:
        check_count(self.max_width, "max_width")

    def layout(self, network: Network) -> Layout:
        layers = find_layers(network)
        return Layout(kronecker_blocks(layers, network.leaves, self.max_width), layers.uses)


@dataclass(frozen=True)
class SampleSpace(Structure):
    """The whole matrix, as one row for each predicted value. Solves are exact, among those rows."""

    is_averaged: ClassVar = False

    def layout(self, network: Network) -> Layout:
        return Layout([RootBlock(_all(network))], [])


@dataclass(frozen=True)
class MatrixFree(Structure):
    """The whole matrix, through its products. Solves are by conjugate gradients."""

    is_averaged: ClassVar = False

    def layout(self, network: Network) -> Layout:
        return Layout([], [])
