"""What a run trains on, as far as its plan and its identity need to know: tasks' prompts, or demonstrations."""

from typing import NamedTuple, Protocol

from open_rl.data.chat import PromptEncoder
from open_rl.data.examples import Examples

BUSY_ROW = {"cpu": 512, "cuda": 4096}
"""Tokens beside the prompt from which a row keeps the device busy."""


class DataFacts(NamedTuple):
    """What a later start compares to tell whether it has the same data."""

    fingerprint: str
    description: str
    parts: list[Examples]


class Feed(Protocol):
    """`TaskFeed` is that of RL, and `DemonstrationFeed` that of SFT and DPO."""

    @property
    def encoder(self) -> PromptEncoder:
        """For what all the data shares: the tokenizer and the template."""

    @property
    def stop_ids(self) -> tuple[int, ...]: ...

    @property
    def system_prompts(self) -> list[str | None]: ...

    @property
    def reader(self) -> str:
        """A digest of the code that has read the rows."""

    @property
    def trained(self) -> DataFacts: ...

    @property
    def evaluated(self) -> DataFacts: ...

    @property
    def batches_per_pass(self) -> float:
        """The batches in one pass over the data. It has a fraction where a batch runs on into the next pass."""

    @property
    def longest(self) -> int:
        """The most tokens that must share a training row."""

    def row_length(self, on_gpu: bool) -> int:
        """Returns the `pack_length` that suits this data."""
