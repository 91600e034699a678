"""Nested dissection of a graph (George, 1973), as the ordering for a multifrontal factorisation.

A *separator* is a set of vertices whose removal cuts a graph in two. Each half is cut again, which
gives a tree. The separators here are level sets of the distance from one of a few far-apart
*landmark* vertices. Neighbours' distances differ by at most 1, so the vertices at one distance
separate the nearer ones from the farther, in any part of the graph. All parts of one depth are cut
at once.
"""

from typing import NamedTuple

import numpy as np
import scipy

_LANDMARKS = 5
"""More landmarks offer more directions to cut in, and each costs one search of the graph."""
_LEAF = 12
"""A part of at most this many vertices is not cut. Less saves memory, and more saves overhead."""
_THIN = 48
"""If no level set is larger than this, minimum degree leaves no large core, and is quicker."""
_WIDE = 1 / 8
"""A level set with this share of the vertices shows a graph that has no small separators."""


class Tree(NamedTuple):
    """A tree of separators. Each vertex lies in one node, and no edge joins different branches.

    Attributes:
        depths: For each vertex, the depth of its node.
        nodes: For each vertex, the number of its node among those of that depth.
        parents: For each depth, the parent of each node. Those of the roots have no meaning.
    """

    depths: np.ndarray
    nodes: np.ndarray
    parents: list[np.ndarray]


def dissect(size: int, rows: np.ndarray, columns: np.ndarray) -> Tree | None:
    """Return the tree for a graph with these edges, or `None` if the graph is not like a mesh."""
    graph = scipy.sparse.csr_array((np.ones(len(rows)), (rows, columns)), (size, size))
    graph = graph + graph.T
    count, parts = scipy.sparse.csgraph.connected_components(graph, directed=False)

    def from_farthest(scores: np.ndarray) -> np.ndarray:
        """Return the distances from the vertex with the highest score in each component."""
        keys = np.zeros(count, int)
        np.maximum.at(keys, parts, scores * size + np.arange(size))
        search = scipy.sparse.csgraph.dijkstra
        return search(graph, indices=keys % size, unweighted=True, min_only=True).astype(int)

    nearest = from_farthest(np.zeros(size, int))
    is_largest = parts == np.bincount(parts).argmax()
    if not _THIN < np.bincount(nearest[is_largest]).max() < _WIDE * is_largest.sum():
        return None
    distances = [nearest]
    for _ in range(_LANDMARKS - 1):
        distances.append(from_farthest(nearest))
        nearest = np.minimum(nearest, distances[-1])
    return _cut(np.array(distances, np.int32), parts.astype(int), count)


def _cut(distances: np.ndarray, parts: np.ndarray, count: int) -> Tree:
    """Halve the parts again and again, each at its mean distance from the best landmark.

    `distances` has a row for each landmark, and `parts` numbers the `count` components.
    """
    remaining = np.arange(len(parts))
    tree = Tree(np.empty_like(remaining), np.empty_like(remaining), [np.zeros(count, int)])
    while len(remaining):
        sizes, sides = np.bincount(parts), np.zeros(len(remaining), int)
        best = np.full(len(sizes), np.inf)
        for distance in distances:
            means = np.rint(np.bincount(parts, distance) / sizes).astype(np.int32)
            signs = np.sign(distance - means[parts])
            counts = np.bincount(3 * parts + 1 + signs, minlength=3 * len(sizes))
            below, on, above = counts.reshape(-1, 3).T
            # A small separator between balanced halves has the least score. A leaf stays on side 0.
            score = np.where(sizes > _LEAF, (on + 0.5) / (below * above + 0.5), np.inf)
            np.copyto(sides, signs, where=(score < best)[parts])
            best = np.minimum(best, score)
        remains = sides != 0
        placed = remaining[~remains]
        tree.depths[placed], tree.nodes[placed] = len(tree.parents) - 1, parts[~remains]
        halves = (2 * parts + (sides > 0))[remains]
        is_used = np.bincount(halves) > 0
        remaining, distances = remaining[remains], distances[:, remains]
        parts = (np.cumsum(is_used) - 1)[halves]
        tree.parents.append(np.flatnonzero(is_used) // 2)
    return tree._replace(parents=tree.parents[:-1])
