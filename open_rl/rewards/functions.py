"""Users' reward functions, in TRL's signature or either of verl's. This runs in the workers."""

import asyncio
import inspect
import json
import math
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import fmean
from typing import Any

from open_rl.data.cells import column_key
from open_rl.data.columns import Example
from open_rl.errors import InputError
from open_rl.files.lookup import load_object
from open_rl.pictures.picture import opened
from open_rl.rewards.answer import Answer
from open_rl.rewards.outcome import Outcome

_SAMPLE_PARAMETERS = {"completions", "completion_ids", "environments", "last_replies", "solution_str", "solution_strs"}


class _Logs:
    """What one call has noted through TRL's `log_metric` and `log_extra`."""

    def __init__(self, samples: int) -> None:
        self.metrics: defaultdict[str, list[float]] = defaultdict(list)
        self.columns: list[dict[str, Any]] = [{} for _ in range(samples)]

    def log_metric(self, name: str, value: float) -> None:
        if math.isfinite(value):
            self.metrics[str(name)].append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        plain = json.loads(json.dumps(list(values), default=str))
        if len(plain) != len(self.columns):
            raise ValueError(
                f"log_extra needs a value for each of {len(self.columns)} completions, but got {len(plain)}"
            )
        for own, value in zip(self.columns, plain, strict=True):
            own[str(column)] = value


class RewardFunction:
    """Calls one of the user's functions with the arguments that it names."""

    def __init__(self, function: str | Callable, keywords: dict[str, Any]) -> None:
        """`keywords` is `reward_kwargs`."""
        self.function = load_object(function, "reward_fn") if isinstance(function, str) else function
        if isinstance(self.function, type):
            self.function = self.function()
        if not callable(self.function):
            raise InputError(f"reward_fn must be a function, but {function!r:.80} is not.")
        named = getattr(self.function, "func", self.function)  # Looks through `functools.partial`.
        self.name = getattr(named, "__name__", type(named).__name__).strip("<>")
        self.parameters = inspect.signature(self.function).parameters
        self.is_batched = "solution_str" not in self.parameters
        if not _SAMPLE_PARAMETERS & self.parameters.keys():
            raise InputError(
                f"Cannot tell how to call reward_fn {self.name}. Name its parameters as TRL does, "
                "(completions, **kwargs), or as verl does, (data_source, solution_str, ground_truth, extra_info). "
                "For only the last turn of each episode, name last_replies."
            )
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters.values())
        self._keywords = keywords
        self._loop: asyncio.AbstractEventLoop | None = None

    def takes(self, name: str) -> bool:
        return self._takes_any or name in self.parameters

    def lacks(self, example: Example) -> list[str]:
        """Returns the parameters that need a value, and that this row has none for."""
        given = self._arguments(example, [Answer("")], _Logs(1))
        named = (each for each in self.parameters.values() if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL))
        return [each.name for each in named if each.default is each.empty and each.name not in given]

    def __call__(self, example: Example, answers: list[Answer]) -> list[Outcome]:
        """Returns an outcome for each answer. A function that takes `solution_str` must be given only one."""
        logs = _Logs(len(answers))
        arguments = self._arguments(example, answers, logs)
        # A column that only some rows have is None in the others.
        arguments |= {name: [None] * len(answers) if self.is_batched else None for name in self.lacks(example)}
        if self.takes("environments") and any(answer.environment for answer in answers):
            environments = [answer.environment and pickle.loads(answer.environment) for answer in answers]
            arguments["environments"] = environments if self.is_batched else environments[0]
        taken = {name: value for name, value in arguments.items() if self.takes(name)}
        has_pictures = example.pictures or any(answer.has_pictures for answer in answers)
        result = self.function(**(opened(taken) if has_pictures else taken))
        if inspect.isawaitable(result):
            self._loop = self._loop or asyncio.new_event_loop()  # One loop, so that clients can be kept between calls.
            result = self._loop.run_until_complete(result)
        results = _one_per_completion(result, len(answers)) if self.is_batched else [result]
        outcomes = [Outcome.of(each) for each in results]
        for outcome, columns in zip(outcomes, logs.columns, strict=True):
            outcome.metrics = {name: fmean(values) for name, values in logs.metrics.items()}
            outcome.columns = columns
        return outcomes

    def _arguments(self, example: Example, answers: list[Answer], logs: _Logs) -> dict[str, Any]:
        columns = {column_key(name): value for name, value in example.columns.items()} | example.columns
        from_trl: dict[str, Any] = {
            "trainer_state": example.trainer_state,
            "log_metric": logs.log_metric,
            "log_extra": logs.log_extra,
        }
        # Neither TRL nor verl has these, so a function gets them only by naming them.
        ours: dict[str, Any] = {"last_replies": [answer.last_reply for answer in answers]}
        if not self.is_batched:
            ours = {"last_reply": answers[0].last_reply}
        ours = {name: value for name, value in ours.items() if name in self.parameters and name not in columns}
        if self.is_batched and "solution_strs" not in self.parameters:
            return {**from_trl, **self._as_in_trl(example, columns, answers), **ours, **self._keywords}

        # A function in verl's signature gets more than verl's four only by naming it.
        from_trl = {name: value for name, value in from_trl.items() if name in self.parameters}
        return {**from_trl, **self._as_in_verl(example, columns, answers), **ours, **self._keywords}

    def _as_in_verl(self, example: Example, columns: dict[str, Any], answers: list[Answer]) -> dict[str, Any]:
        from_verl = {
            "data_source": (example.raw and example.raw.data_source)
            or columns.get("data_source")
            or example.verifier
            or example.usual_verifier,
            "ground_truth": example.given_truth,
            "extra_info": columns if columns.get("extra_info") is None else columns["extra_info"],
        }
        named = {name: value for name, value in columns.items() if name in self.parameters and value is not None}
        if not self.is_batched:
            return {**named, **from_verl, "solution_str": answers[0].text}
        # verl's batched signature has its names in the plural.
        shared = named | {f"{name}s": value for name, value in from_verl.items()}
        lists = {name: [value] * len(answers) for name, value in shared.items()}
        return {**lists, "solution_strs": [answer.text for answer in answers]}

    def _as_in_trl(self, example: Example, columns: dict[str, Any], answers: list[Answer]) -> dict[str, Any]:
        shared = {**columns, "ground_truth": example.given_truth}
        if example.raw:
            # Exactly the row's own columns, and ours only by name.
            own = {name: value for name, value in example.columns.items() if name != "completion"}
            shared = {name: value for name, value in shared.items() if name in self.parameters} | own
            shared["prompts"] = example.raw.prompt
        else:
            shared["prompts"] = example.prompt
        completions: list[Any]
        if example.is_chat:
            completions = [answer.messages or [{"role": "assistant", "content": answer.text}] for answer in answers]
        else:
            completions = [answer.text for answer in answers]
        lists = {name: [value] * len(answers) for name, value in shared.items()}
        return {**lists, "completions": completions, "completion_ids": [list(answer.tokens) for answer in answers]}


def _one_per_completion(result: Any, count: int) -> list[Any]:
    """Splits what a batched function has returned, which is a list or a dict of lists."""
    if isinstance(result, dict):
        result = [dict(zip(result, values, strict=True)) for values in zip(*result.values(), strict=True)]
    if not hasattr(result, "__iter__") or isinstance(result, str) or len(result := list(result)) != count:
        raise ValueError(f"it must return one reward for each of {count} completions, but returned {result!r:.80}")
    return result
