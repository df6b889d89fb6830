"""The stored run's own callback."""

from dataclasses import dataclass

from olmo_core.train.callbacks import Callback


@dataclass
class Tally(Callback):
    """Counts sampled tokens over the whole run, which is right after a resume only if its state is restored."""

    _tokens: int = 0

    def state_dict(self):
        return {"tokens": self._tokens}

    def load_state_dict(self, state_dict):
        self._tokens = state_dict["tokens"]

    def pre_step(self, batch):
        self._tokens += sum(len(sample.completion.tokens) for group in batch["groups"] for sample in group.samples)
        self.trainer.record_metric("tally", self._tokens)


def varied(completion_ids, **_):
    return [sum(ids) % 17 / 16 for ids in completion_ids]
