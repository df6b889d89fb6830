"""The pictures in a prefix tree: their embeddings, and what they do to attention and to positions."""

import numpy as np
import torch

from open_rl.devices.device import upload
from open_rl.errors import InputError
from open_rl.model.interface import PictureInputs
from open_rl.model.tree import PrefixTree
from open_rl.model.vision import VisionTower
from open_rl.pictures.picture import Pictures
from open_rl.pictures.tokens import find_runs


class TreePictures:
    """The pictures of one prefix tree.

    Two sequences share a run of a picture's tokens whole or not at all, so each run is one stretch of the tree.
    """

    def __init__(self, tree: PrefixTree, pictures: Pictures, tower: VisionTower) -> None:
        """Where a picture's tokens see each other both ways, this notes that in the tree."""
        self._tower = tower
        self._runs = find_runs(tree.tokens, pictures, tower.processor.run_lengths)
        if tower.processor.sees_both_ways:
            tree.sees_until = np.arange(len(tree))
            for run in self._runs:
                tree.sees_until[run.start : run.stop] = run.stop - 1
        self.rotary_positions: np.ndarray | None = None
        """(3, tokens), for a family with M-RoPE."""
        self._next_positions = tree.positions + 1
        if tower.processor.has_grid_positions:
            self.rotary_positions, self._next_positions = self._grid_positions(tree)

    @classmethod
    def of(cls, tree: PrefixTree, pictures: Pictures, tower: VisionTower | None) -> "TreePictures | None":
        """Returns None for a tree of text."""
        if not pictures or tree.tokens.min(initial=0) >= 0:
            return None
        if tower is None:
            raise InputError(
                "A sample has a picture, and the reference, the critic or the teacher reads only text. "
                "Use one of the policy's family."
            )
        return cls(tree, pictures, tower)

    def inputs(self, indices: np.ndarray, device: torch.device) -> PictureInputs:
        """Returns the inputs for the tree's tokens of these rising indices. Those past the tree's end are padding."""
        places = []
        embeddings = []
        for run in self._runs:
            first, stop = np.searchsorted(indices, [run.start, run.stop])
            if first < stop:
                before = sum(self._tower.processor.run_lengths(run.picture)[: run.tile])
                rows = upload(before + indices[first:stop] - run.start, device)
                embeddings.append(self._tower.embeddings(run.picture).index_select(0, rows))
                places.append(np.arange(first, stop))

        inputs = PictureInputs()
        if places:
            inputs = PictureInputs(upload(np.concatenate(places), device), torch.cat(embeddings))
        if self.rotary_positions is not None:
            inputs.rotary_positions = upload(self.rotary_positions.take(indices, axis=1, mode="clip"), device)
        return inputs

    def _grid_positions(self, tree: PrefixTree) -> tuple[np.ndarray, np.ndarray]:
        """Returns each token's time, row and column, and the position of the text that would follow it.

        A picture's tokens count their rows and columns from where it starts, and the text goes on after the larger:

            tokens   a b | 2 x 3 picture | c
            time     0 1 | 2 2 2 2 2 2   | 5
            row      0 1 | 2 2 2 3 3 3   | 5
            column   0 1 | 2 3 4 2 3 4   | 5
        """
        steps = np.ones(len(tree), np.int64)
        within = np.zeros((3, len(tree)), np.int64)
        for run in self._runs:
            rows, columns = self._tower.processor.grid_of(run.picture)
            within[1:, run.start : run.stop] = np.divmod(np.arange(rows * columns), columns)
            steps[run.start : run.stop] = 0
            steps[run.stop - 1] = max(rows, columns)
        starts = np.zeros(len(tree), np.int64)
        for path in tree.paths:
            starts[path] = np.cumsum(steps[path]) - steps[path]
        return starts + within, starts + steps

    def rotary_shift(self, path: np.ndarray) -> int:
        """Returns what RoPE adds to the positions of the text that follows this path."""
        return int(self._next_positions[path[-1]]) - len(path) if len(path) else 0
