"""The documents of a row as a tree, in which a common prefix stands once, and the mask on it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.lowering.visibility import Band, Lane, Visibility
from perceive_graph.compiler.support.arrays import Array


@dataclass(frozen=True, eq=False)
class PrefixTree:
    """Tokens are numbered along the row, without its padding. Nodes are in depth-first order."""

    columns: Array  # for each token, its column
    node_of: Array  # for each token, its node
    path_of: Array  # for each token, its document's place in the depth-first order
    token_of: Array  # for each node, its token in the first path through it

    @property
    def saving(self) -> float:
        """The share of the tokens that need not be run."""
        return 1 - len(self.token_of) / len(self.node_of)

    def mask(self, of_row: Visibility) -> Visibility:
        """Each node sees what its token sees in the row."""
        columns, token_of = self.columns[None], self.token_of[None]
        rows = of_row.of_queries(columns[:, self.token_of]).of_keys(columns)
        at_nodes = {id(lane.bits): lane.bits[:, self.token_of] for lane in rows.lanes}

        def on_tree(lane: Lane) -> Lane:
            # Nodes rise along a path, so an interval stays one. It also takes in the branches
            # that ended on the way, which the band hides.
            is_used = lane.start < lane.stop
            start = np.where(is_used, self.node_of.take(lane.start, mode="clip"), 0)
            stop = np.where(is_used, self.node_of.take(lane.stop - 1, mode="clip") + 1, 0)
            bands = [band._replace(value=band.value[0, token_of]) for band in lane.bands]
            return Lane(start, stop, lane.wants, at_nodes[id(lane.bits)], (*bands, self._on_path))

        own = np.where(rows.own >= 0, self.node_of[rows.own], -1)
        shape = 1, len(self.token_of), len(self.token_of)
        return Visibility(shape, tuple(map(on_tree, rows.lanes)), own, rows.valid, rows.valid)

    @cached_property
    def _on_path(self) -> Band:
        """An earlier node lies on a query's path unless all paths through it came before."""
        last_path = np.zeros(len(self.token_of), np.int32)
        np.maximum.at(last_path, self.node_of, self.path_of)
        path = self.path_of[self.token_of]
        return Band(
            last_path[None], path[None], np.full((1, len(path)), last_path.max() + 1, np.int32)
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class TreeBatch(Batch):
    """What attention takes in place of a batch of one row, when its tensors hold a tree's nodes."""

    row: Batch
    tree: PrefixTree

    @cached_property
    def visibility(self) -> Visibility:
        return self.tree.mask(self.row.layer(self.layer_kind).head(self.head_kind).visibility)


def on_tree(row: Batch, tree: PrefixTree) -> TreeBatch:
    columns = tree.columns[None, tree.token_of]
    return TreeBatch(
        row.instance,
        row.tokens,
        row.device,
        query_columns=columns,
        key_columns=columns,
        row=row,
        tree=tree,
    )


def prefix_tree(row: Batch, features: list[Array]) -> PrefixTree:
    """The smallest tree on which each token gets what it would get in its own document.

    `row` has one item, with some valid token. `features` have an integer for each column, and two
    tokens share a node only if these agree, and their labels too.
    """
    tokens = row.tokens
    (columns,) = tokens.valid[0].nonzero()
    labels = [tokens.segment, *tokens.indices, tokens.offset, *tokens.fields.values()]
    may_fork = _may_fork_after(row, columns)
    table = [each.ravel()[columns] for each in (*features, *labels)]
    records = np.stack([*table, may_fork], axis=1, dtype=np.int64)
    borders = np.flatnonzero(np.diff(tokens.document[0, columns])) + 1
    documents = np.split(np.arange(len(columns)), borders)

    # Once they are sorted, a document has its longest prefix in common with the one before it.
    documents.sort(key=lambda document: records[document].tobytes())
    node_of, path_of = np.empty((2, len(columns)), np.int32)
    added, nodes, before = [], 0, documents[0][:0]
    for path, document in enumerate(documents):
        common = _common_length(records[before], records[document])
        shared = np.flatnonzero(may_fork[document[:common]]).max(initial=-1) + 1
        added.append(document[shared:])
        node_of[document[:shared]] = node_of[before[:shared]]
        node_of[added[-1]] = nodes + np.arange(len(added[-1]))
        path_of[document] = path
        nodes, before = nodes + len(added[-1]), document
    return PrefixTree(columns, node_of, path_of, np.concatenate(added))


def _common_length(first: Array, second: Array) -> int:
    length = min(len(first), len(second))
    (differing,) = (first[:length] != second[:length]).any(axis=1).nonzero()
    return int(differing.min(initial=length))


def _may_fork_after(row: Batch, columns: Array) -> Array:
    """For each token, whether nothing up to it sees past it, in any kind of layer or head."""
    furthest = np.arange(len(columns))
    for kind in row.instance.definition.kinds:
        mask = row.layer(kind.layer).head(kind.head).visibility
        for lane in mask.of_queries(columns[None]).of_keys(columns[None]).lanes:
            _raise_to_last_seen(furthest, lane)
    is_closed: Array = np.maximum.accumulate(furthest) == np.arange(len(columns))
    return is_closed


def _raise_to_last_seen(furthest: Array, lane: Lane) -> None:
    """An interval may end on hidden keys, so all queries walk back until they see one."""
    (queries,) = lane.wants[0].nonzero()
    keys = lane.stop[0, queries] - 1

    def at_query(column: Array) -> Array:
        return np.asarray(column[0, queries])

    def at_key(column: Array) -> Array:
        return np.asarray(column[0, keys])

    while (is_open := (keys > furthest[queries]) & (keys >= at_query(lane.start))).any():
        queries, keys = queries[is_open], keys[is_open]
        is_seen = lane.allows(at_query, at_key, keys)
        furthest[queries[is_seen]] = keys[is_seen]
        keys -= 1
