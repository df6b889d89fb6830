"""open-instruct's mixer syntax: `SOURCE AMOUNT SOURCE AMOUNT ...`."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from open_rl.errors import InputError

_MOST_ROWS = 10**9


@dataclass
class Ingredient:
    source: Any
    amount: int | float
    """A row count, or as a float a fraction of the source."""
    split: str | None
    usual_split: str
    setting_name: str

    def select(self, available: int) -> np.ndarray:
        """Row numbers: the whole source as often as it fits, then a sample that is the same in every run."""
        count = self.amount if isinstance(self.amount, int) else int(round(self.amount * available, 6))
        if count > _MOST_ROWS:
            raise InputError(f"{self.setting_name} asks for {count:,} rows of one source. Lower the amount.")
        repeats, rest = divmod(count, available)
        sample = np.sort(np.random.default_rng(0).permutation(available)[:rest])
        return np.concatenate([np.tile(np.arange(available), repeats), sample])


def parse_mixer(items: list[Any], splits: list[str], setting_name: str, usual_split: str) -> list[Ingredient]:
    """A source without an amount is used whole."""
    pairs: list[list[Any]] = []
    for item in items:
        if not isinstance(item, str | int | float) or not re.fullmatch(r"-?(\d+\.?\d*|\.\d+)", str(item)):
            pairs.append([item, None])
        elif not pairs or pairs[-1][1] is not None or float(item) <= 0:
            raise InputError(f"{setting_name} takes SOURCE AMOUNT pairs with amounts above 0; {item} does not fit.")
        else:
            pairs[-1][1] = float(item) if "." in str(item) else int(item)
    chosen: list[str | None] = [*splits] if len(splits) > 1 else [splits[0] if splits else None] * len(pairs)
    if len(chosen) != len(pairs):
        raise InputError(
            f"{setting_name}_splits has {len(splits)} splits for {len(pairs)} sources. Give one, or one each."
        )
    return [
        Ingredient(source, amount or 1.0, split, usual_split, setting_name)
        for (source, amount), split in zip(pairs, chosen, strict=True)
    ]
