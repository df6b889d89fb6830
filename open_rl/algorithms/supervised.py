"""The objectives that learn from given rows: SFT and DPO."""

from collections import Counter
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from open_rl.algorithms.objective import Objective
from open_rl.algorithms.supervised_settings import DPO, SFT, SupervisedSettings
from open_rl.devices.device import upload
from open_rl.learner.micro_batch import Losses, MicroBatch
from open_rl.types import Datum

LOSS = "loss/total_avg"
IS_REJECTED = "is_rejected"
"""The input that tells the two answers of a pair apart. An answer of several turns may be several data."""
REFERENCE_TOTAL = "reference_total"
"""The input with the reference's log-prob of the whole answer that the datum belongs to."""


class Totals(NamedTuple):
    """Metrics before they are divided by the `divisor`, so that those of several batches can be added up."""

    sums: dict[str, float]
    divisor: int


class SupervisedObjective(Objective, Protocol):
    """An objective that can also be measured on rows that are not trained on."""

    def measure(self, data: list[Datum], logprobs: list[np.ndarray]) -> Totals: ...


class Imitation(SupervisedObjective):
    """SFT: the mean of the negative log-probs of all the step's targets."""

    always_logs = (LOSS,)

    def weigh(self, data: list[Datum], whole_step: list[Datum]) -> list[Datum]:
        targets = sum(len(datum.targets) for datum in data)
        return [datum.with_inputs(weights=1 / targets) for datum in data]

    def __call__(self, batch: MicroBatch) -> Losses:
        losses = -batch.logprobs()
        return Losses(losses, {LOSS: batch.weighted_sum(losses.detach())})

    def measure(self, data: list[Datum], logprobs: list[np.ndarray]) -> Totals:
        every = np.concatenate(logprobs)
        return Totals({"loss": -float(every.sum(dtype=float))}, len(every))


class Preference(SupervisedObjective):
    """DPO: the mean over pairs of -log sigmoid(margin). The data of a pair have the same `episode`.

    An answer's reward is beta x (its log-prob - the reference's), and with `dpo_norm` that is divided by its length.
    The margin is the chosen answer's reward minus the rejected one's.
    """

    needs_whole_episodes = True
    always_logs = (LOSS,)
    _LOGGED_AS = (
        ("loss", LOSS),
        ("accuracy", "rewards/accuracy"),
        ("margin", "rewards/margin"),
        ("chosen", "rewards/chosen"),
        ("rejected", "rewards/rejected"),
    )

    def __init__(self, settings: SupervisedSettings) -> None:
        self.beta = settings.margin_scale
        self._divides_by_length = settings.dpo_loss_type == "dpo_norm"

    def weigh(self, data: list[Datum], whole_step: list[Datum]) -> list[Datum]:
        """Every target gets its pair's loss, so the weights of a pair's targets add up to its share of the mean."""
        targets: Counter[int] = Counter()
        for datum in data:
            targets[datum.episode] += len(datum.targets)
        return [datum.with_inputs(weights=1 / (len(targets) * targets[datum.episode])) for datum in data]

    def __call__(self, batch: MicroBatch) -> Losses:
        logprobs = batch.logprobs()
        if not batch.data:  # A filler, whose weight is 0.
            return Losses(logprobs, {logged: logprobs.new_zeros(()) for _, logged in self._LOGGED_AS})
        by_pair = self._by_pair(batch.data, logprobs)
        pair_of_target = batch.episode_numbers
        sums = {logged: batch.weighted_sum(by_pair[name].detach()[pair_of_target]) for name, logged in self._LOGGED_AS}
        return Losses(by_pair["loss"][pair_of_target], sums)

    def measure(self, data: list[Datum], logprobs: list[np.ndarray]) -> Totals:
        by_pair = self._by_pair(data, torch.from_numpy(np.concatenate(logprobs)))
        return Totals(
            {name: by_pair[name].sum().item() for name in ("loss", "accuracy", "margin")}, len(by_pair["loss"])
        )

    def _by_pair(self, data: list[Datum], logprobs: Tensor) -> dict[str, Tensor]:
        """Returns the loss and its metrics for each pair, in the order in which the data first have them."""
        answers = answer_numbers(data)
        lengths = [len(datum.targets) for datum in data]
        is_part_of = np.zeros((answers.max() + 1, len(data)))  # (answers, data): 1 where a datum is of an answer.
        is_part_of[answers, np.arange(len(data))] = 1
        reference = np.zeros(len(is_part_of))
        reference[answers] = [datum.inputs[REFERENCE_TOTAL] for datum in data]
        scale = self.beta / (is_part_of @ lengths) if self._divides_by_length else np.full(len(is_part_of), self.beta)

        # A margin is a small difference of large sums, so these are taken in float64.
        device = logprobs.device
        of_data = torch.stack([each.sum() for each in logprobs.double().split(lengths)])
        totals = (upload(is_part_of, device) * of_data).sum(1)
        chosen, rejected = (upload(scale, device) * (totals - upload(reference, device))).view(-1, 2).unbind(1)
        margin = chosen - rejected
        return {
            "loss": -torch.nn.functional.logsigmoid(margin),
            "accuracy": (margin > 0).double(),
            "margin": margin,
            "chosen": chosen,
            "rejected": rejected,
        }


def answer_numbers(data: list[Datum]) -> np.ndarray:
    """Returns each datum's answer: 0 and 1 for the first pair's chosen and rejected one, 2 and 3 for the next."""
    pairs: dict[int, int] = {}
    answers = []
    for datum in data:
        pair = pairs.setdefault(datum.episode, len(pairs))
        answers.append(2 * pair + int(datum.inputs[IS_REJECTED]))
    return np.array(answers)


def build_objective(settings: SupervisedSettings) -> SupervisedObjective:
    objectives: dict[str, SupervisedObjective] = {SFT: Imitation(), DPO: Preference(settings)}
    return objectives[settings.objective]
