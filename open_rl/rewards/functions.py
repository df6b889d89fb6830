"""Users' reward functions, in TRL's batch signature or verl's `compute_score`. This runs in the workers."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from open_rl.data.columns import Example, column_key
from open_rl.errors import InputError
from open_rl.lookup import load_object


class RewardFunction:
    """Calls one of the user's functions with the arguments that it names."""

    def __init__(self, function: str | Callable) -> None:
        self.function = load_object(function, "reward_fn") if isinstance(function, str) else function
        if isinstance(self.function, type):
            self.function = self.function()
        if not callable(self.function):
            raise InputError(f"reward_fn must be a function, but {function!r:.80} is not.")
        named = getattr(self.function, "func", self.function)  # Looks through `functools.partial`.
        self.name = getattr(named, "__name__", type(named).__name__).strip("<>")
        self.parameters = inspect.signature(self.function).parameters
        self.takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters.values())
        self.is_batched = "solution_str" not in self.parameters
        if self.is_batched and not {"completions", "completion_ids"} & self.parameters.keys():
            raise InputError(
                f"Cannot tell how to call reward_fn {self.name}. Name its parameters as TRL does, "
                "(completions, **kwargs), or as verl does, (data_source, solution_str, ground_truth, extra_info)."
            )
        self._loop: asyncio.AbstractEventLoop | None = None

    def lacks(self, example: Example) -> list[str]:
        """The parameters that need a value, and that this row has none for."""
        given = self._arguments(example, [""], [[]])
        named = (each for each in self.parameters.values() if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL))
        return [each.name for each in named if each.default is each.empty and each.name not in given]

    def __call__(self, example: Example, texts: list[str], tokens: list[list[int]]) -> list[Any]:
        """A function in verl's signature gets one completion at a time."""
        arguments = self._arguments(example, texts, tokens)
        # A column that only some rows have is None in the others.
        arguments |= {name: [None] * len(texts) if self.is_batched else None for name in self.lacks(example)}
        result = self.function(
            **{name: value for name, value in arguments.items() if self.takes_any or name in self.parameters}
        )
        if inspect.isawaitable(result):
            self._loop = self._loop or asyncio.new_event_loop()  # One loop, so that clients can be kept between calls.
            result = self._loop.run_until_complete(result)
        if not self.is_batched:
            return [result]
        if isinstance(result, dict):
            result = [dict(zip(result, values, strict=True)) for values in zip(*result.values(), strict=True)]
        if not hasattr(result, "__iter__") or isinstance(result, str) or len(result := list(result)) != len(texts):
            raise ValueError(
                f"it must return one reward for each of {len(texts)} completions, but returned {result!r:.80}"
            )
        return result

    def _arguments(self, example: Example, texts: list[str], tokens: list[list[int]]) -> dict[str, Any]:
        columns = {column_key(name): value for name, value in example.columns.items()} | example.columns
        if not self.is_batched:
            fixed = {"data_source": example.verifier or example.usual_verifier, "extra_info": columns}
            named = {name: value for name, value in columns.items() if name in self.parameters and value is not None}
            return {**fixed, **named, "ground_truth": example.ground_truth, "solution_str": texts[0]}
        prompt = example.messages if example.is_chat else "".join(turn["content"] for turn in example.messages)
        shared = {**columns, "ground_truth": example.ground_truth, "prompts": prompt}
        completions = [[{"role": "assistant", "content": text}] if example.is_chat else text for text in texts]
        return {
            **{name: [value] * len(texts) for name, value in shared.items()},
            "completions": completions,
            "completion_ids": tokens,
        }
