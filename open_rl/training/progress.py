"""How far a step of several updates has got. A stop between two updates saves this, and a resume goes on from it."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from open_rl.algorithms.settings import AlgorithmSettings
from open_rl.pictures.picture import Pictures
from open_rl.stored.forms import DatumForm, ProgressForm
from open_rl.tasks.stored_groups import picture_forms, pictures_from
from open_rl.types import Datum, pictures_of


@dataclass
class StepProgress:
    """The data and metrics of the step that is under way."""

    data: list[Datum] = field(default_factory=list)
    """The first rank alone holds them."""
    updates: list[range] = field(default_factory=list)
    """For each update, its episodes' places in the order in which they are dealt."""
    done: int = 0
    """How many of the updates the weights hold."""
    metrics: dict[str, float] = field(default_factory=dict)
    by_update: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """Metrics that have a value for each update."""
    has_reference_logprobs: bool = False

    @property
    def episode_count(self) -> int:
        return self.data[-1].episode + 1 if self.data else 0

    def next_mini_batch(self, shuffle_seed: int | None = None) -> list[Datum]:
        """Returns the next update's data. A seed deals the episodes in a random order, the same each epoch."""
        places = self.updates[self.done]
        order = np.arange(self.episode_count)
        if shuffle_seed is not None:
            order = np.random.default_rng(shuffle_seed).permutation(order)
        episodes = set(order[places.start : places.stop].tolist())
        return [datum for datum in self.data if datum.episode in episodes]

    def to_form(self) -> ProgressForm:
        return {
            "data": [_datum_form(datum) for datum in self.data],
            "pictures": picture_forms(pictures_of(self.data)),
            "updates": self.updates,
            "done": self.done,
            "metrics": self.metrics,
            "by_update": dict(self.by_update),
            "has_reference_logprobs": self.has_reference_logprobs,
        }

    @classmethod
    def from_form(cls, form: ProgressForm) -> "StepProgress":
        pictures = pictures_from(form["pictures"])
        return cls(
            data=[_datum_from(datum, pictures) for datum in form["data"]],
            updates=form["updates"],
            done=form["done"],
            metrics=form["metrics"],
            by_update=defaultdict(list, form["by_update"]),
            has_reference_logprobs=form["has_reference_logprobs"],
        )


def _datum_form(datum: Datum) -> DatumForm:
    return {
        "tokens": datum.tokens,
        "positions": datum.positions,
        "targets": datum.targets,
        "inputs": datum.inputs,
        "episode": datum.episode,
        "sampling_mask": datum.sampling_mask,
        "pictures": list(datum.pictures),
        "routing": datum.routing,
    }


def _datum_from(form: DatumForm, pictures: Pictures) -> Datum:
    return Datum(
        tokens=form["tokens"],
        positions=form["positions"],
        targets=form["targets"],
        inputs=form["inputs"],
        episode=form["episode"],
        sampling_mask=form["sampling_mask"],
        pictures={key: pictures[key] for key in form["pictures"]},
        routing=form["routing"],
    )


def plan_updates(episodes: int, settings: AlgorithmSettings, is_last_step: bool) -> list[range]:
    """Returns the episodes of each update: one range for each mini-batch, repeated for each epoch."""
    mini_batches = np.array_split(np.arange(episodes), settings.num_mini_batches)
    updates = [range(part[0], part[-1] + 1) for part in mini_batches if len(part)] * settings.num_epochs
    return updates[: settings.last_step_updates] if is_last_step else updates
