"""open-instruct's mixer syntax: `SOURCE AMOUNT SOURCE AMOUNT ...`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from open_rl.data.settings import DataSettings
from open_rl.errors import InputError
from open_rl.settings import convert

_MOST_ROWS = 10**9


@dataclass
class Ingredient:
    """One source of a mixer, and how much of it is taken."""

    source: Any
    amount: int | float
    """A row count, or as a float a fraction of the source."""
    split: str | None
    usual_split: str
    setting_name: str
    name: str | None = None
    """What the user calls it, in place of its path."""

    def select(self, available: int, start: int = 0) -> np.ndarray:
        """Returns row numbers: the whole source as often as it fits, then a sample that is the same in every run.

        The sample is a stretch of one fixed shuffle, from `start` on.
        """
        count = self.amount if isinstance(self.amount, int) else int(round(self.amount * available, 6))
        if count > _MOST_ROWS:
            raise InputError(f"{self.setting_name} asks for {count:,} rows of one source. Lower the amount.")
        repeats, rest = divmod(count, available)
        shuffled = np.roll(np.random.default_rng(0).permutation(available), -start)
        return np.concatenate([np.tile(np.arange(available), repeats), np.sort(shuffled[:rest])])


def mixers_of(settings: DataSettings) -> tuple[list[Ingredient], list[Ingredient]]:
    """Returns the training's ingredients and the eval's. It reads no data."""
    mix = parse_mixer(settings.dataset_mixer_list, settings.dataset_mixer_list_splits, "dataset_mixer_list", "train")
    eval_mix = parse_mixer(
        settings.dataset_mixer_eval_list, settings.dataset_mixer_eval_list_splits, "dataset_mixer_eval_list", "test"
    )
    return mix, eval_mix


def parse_mixer(items: list[Any], splits: list[str], setting_name: str, usual_split: str) -> list[Ingredient]:
    """Returns the ingredients of a mixer's list.

    A source without an amount is used whole. {NAME: SOURCE} and {NAME: [SOURCE, AMOUNT]} give it a name.
    """
    ingredients: list[Ingredient] = []
    may_be_an_amount = False
    for name, item in _with_names(items, setting_name):
        if not isinstance(item, str | int | float) or not re.fullmatch(r"-?(\d+\.?\d*|\.\d+)", str(item)):
            ingredients.append(Ingredient(item, 1.0, None, usual_split, setting_name, name))
            may_be_an_amount = True
        elif not may_be_an_amount or float(item) <= 0:
            raise InputError(f"{setting_name} takes SOURCE AMOUNT pairs with amounts above 0; {item} does not fit.")
        else:
            ingredients[-1].amount = float(item) if "." in str(item) else int(item)
            may_be_an_amount = False
    if len(splits) == 1:
        splits = splits * len(ingredients)
    elif splits and len(splits) != len(ingredients):
        raise InputError(
            f"{setting_name}_splits has {len(splits)} splits for {len(ingredients)} sources. Give one, or one each."
        )
    for ingredient, split in zip(ingredients, splits, strict=False):
        ingredient.split = split
    return ingredients


def _with_names(items: list[Any], setting_name: str) -> Iterator[tuple[str | None, Any]]:
    for item in items:
        if type(item) is not dict:  # A `DatasetDict` is a source.
            yield None, item
            continue
        for name, value in item.items():
            if not isinstance(name, str) or not re.fullmatch(r"[\w.+-]+", name):
                raise InputError(
                    f"{setting_name} names a source {name!r:.80}. It becomes part of metrics' names, so use only "
                    "letters, digits and _ . + -"
                )
            yield from ((name, part) for part in convert(setting_name, value, list[Any]))
