"""Users' reward functions, in TRL's batch signature or verl's `compute_score`."""

import inspect
from collections.abc import Callable
from typing import Any

from open_rl.data.columns import Example
from open_rl.errors import InputError
from open_rl.lookup import load_object


class RewardFunction:
    def __init__(self, function: str | Callable) -> None:
        self.function = load_object(function, "reward_fn") if isinstance(function, str) else function
        self.name = getattr(self.function, "__name__", type(self.function).__name__).strip("<>")
        if not callable(self.function):
            raise InputError(f"reward_fn must be a function, but {function!r:.80} is not.")
        self.parameters = inspect.signature(self.function).parameters
        self.is_batched = "solution_str" not in self.parameters
        if self.is_batched and not {"completions", "completion_ids"} & self.parameters.keys():
            raise InputError(
                f"Cannot tell how to call reward_fn {self.name}. Name its parameters as TRL does, "
                "(completions, **kwargs), or as verl does, (data_source, solution_str, ground_truth, extra_info)."
            )

    def __call__(self, example: Example, texts: list[str], tokens: list[list[int]]) -> list[Any]:
        columns = {**example.columns, "ground_truth": example.ground_truth}
        if not self.is_batched:
            fixed = {"data_source": example.verifier, "extra_info": example.columns, **columns}
            return [self._call({**fixed, "solution_str": text}) for text in texts]
        prompt = example.messages if example.is_chat else example.messages[0]["content"]
        arguments: dict[str, Any] = {
            name: [value] * len(texts) for name, value in {**columns, "prompts": prompt}.items()
        }
        arguments["completions"] = [
            [{"role": "assistant", "content": text}] if example.is_chat else text for text in texts
        ]
        arguments["completion_ids"] = tokens
        rewards = list(self._call(arguments))
        if len(rewards) != len(texts):
            raise ValueError(f"it returned {len(rewards)} rewards for {len(texts)} completions")
        return rewards

    def _call(self, arguments: dict[str, Any]) -> Any:
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in self.parameters}
        return self.function(**arguments)
