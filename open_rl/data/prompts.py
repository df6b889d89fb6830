"""The mixed, tokenised prompts of a run."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from open_rl.data.chat import PromptEncoder
from open_rl.data.columns import Example, understand
from open_rl.data.mixer import Ingredient
from open_rl.data.settings import DataSettings
from open_rl.data.sources import read_rows, source_name
from open_rl.errors import InputError

log = logging.getLogger(__name__)


@dataclass
class Prompt:
    row: int
    """Position in the mixed data, counting dropped rows too."""
    source: str
    tokens: list[int]
    example: Example


class PromptSet:
    def __init__(
        self, mix: list[Ingredient], encoder: PromptEncoder, settings: DataSettings, needs_answer: bool
    ) -> None:
        self._prompts: list[Prompt] = []
        self.sources = [source_name(ingredient.source) for ingredient in mix]
        row = 0
        for ingredient, name in zip(mix, self.sources, strict=True):
            rows = read_rows(ingredient.source, ingredient.split)
            examples = [understand(content, place, settings) for place, content in rows]
            if not examples:
                raise InputError(f"{name} has no rows. Give a source that holds prompts.")
            examples = [examples[index] for index in ingredient.select(len(examples))]
            conversations = [example.messages for example in examples if example.messages]
            encoded = iter(encoder.encode(conversations) if conversations else [])
            dropped: Counter[str] = Counter()
            for example in examples:
                tokens = next(encoded) if example.messages else []
                if not tokens:
                    dropped["with no prompt"] += 1
                elif needs_answer and example.ground_truth is None:
                    dropped["with no answer (see ground_truths_key)"] += 1
                elif len(tokens) > settings.max_prompt_token_length:
                    dropped[f"longer than max_prompt_token_length {settings.max_prompt_token_length}"] += 1
                else:
                    self._prompts.append(Prompt(row, name, tokens, example))
                row += 1
            causes = ", ".join(f"{count} {cause}" for cause, count in dropped.items())
            if dropped.total() == len(examples):
                raise InputError(f"No prompt is left of {name}: {causes or 'its amount selects no row'}.")
            if dropped:
                log.warning("Dropped %d of %d rows of %s: %s.", dropped.total(), len(examples), name, causes)

    def __len__(self) -> int:
        return len(self._prompts)

    def __getitem__(self, index: int) -> Prompt:
        return self._prompts[index]

    def __iter__(self) -> Iterator[Prompt]:
        return iter(self._prompts)

    @property
    def longest(self) -> int:
        return max((len(prompt.tokens) for prompt in self), default=0)

    @property
    def largest_token(self) -> int:
        return max((max(prompt.tokens) for prompt in self), default=0)

    def fingerprint(self) -> str:
        content = [(prompt.tokens, prompt.example.ground_truth, prompt.example.verifier) for prompt in self]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]
