"""Plans which queries read which stretches of the cached prompts.

A query's anchor is its deepest token in the prompts' tree, and it sees the keys at or above that. With the queries in
the order of their anchors, each key is seen by a stretch of them. Neighbouring keys join in one block, which is one
call of attention, as long as the scores that its mask hides cost less than another call.
"""

from typing import NamedTuple

import numpy as np

from open_rl.engines.embedded.kv_cache import Tile


class Block(NamedTuple):
    """Keys of one tile, by their index in the tree, and the queries that see any of them."""

    keys: slice
    queries: slice

    @property
    def scores(self) -> int:
        return (self.keys.stop - self.keys.start) * (self.queries.stop - self.queries.start)

    def joined(self, later: "Block") -> "Block":
        queries = slice(self.queries.start, max(self.queries.stop, later.queries.stop))
        return Block(slice(self.keys.start, later.keys.stop), queries)


def blocks_of(tile: Tile, subtree_end: np.ndarray, anchors: np.ndarray, call_cost: int) -> list[Block]:
    """Returns the blocks in which queries with these sorted `anchors` read the tile.

    `call_cost` is the number of scores that take as long as starting a call.
    """
    stop = min(tile.stop, int(anchors[-1]) + 1)
    if stop <= tile.start or tile.reach <= anchors[0]:
        return []
    # A run is keys without a branch between them.
    branches = tile.start + 1 + np.flatnonzero(np.diff(subtree_end[tile.start : stop]))
    starts = np.append(tile.start, branches)
    stops = np.append(branches, stop)
    query_starts, query_stops = np.searchsorted(anchors, [starts, subtree_end[starts]])

    blocks: list[Block] = []
    for key, key_stop, query, query_stop in np.transpose([starts, stops, query_starts, query_stops]).tolist():
        if query == query_stop:
            continue
        run = Block(slice(key, key_stop), slice(query, query_stop))
        if blocks and blocks[-1].joined(run).scores <= blocks[-1].scores + run.scores + call_cost:
            blocks[-1] = blocks[-1].joined(run)
        else:
            blocks.append(run)
    return blocks
