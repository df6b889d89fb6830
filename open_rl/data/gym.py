"""reasoning-gym's generated tasks, as `reasoning_gym:TASK` or `reasoning_gym:TASK,option=value,...`."""

import ast
import functools
import inspect
import json
import re
from typing import Any

import yaml

from open_rl.errors import InputError, first_line, suggest

PREFIX = "reasoning_gym:"
_SIZES = {"train": 10_000, "test": 200}
_SEEDS = {"train": 0, "test": 10**9}  # Row n has the seed plus n.
_ASK = "\n\nPut your final answer between <answer> and </answer>."
_RUNS_CODE = re.compile(r"(?<![\w.])(eval|exec)\(|\b(sympify|parse_expr|parse_latex|Poly)\(")


@functools.cache
def task(name: str, options: str) -> Any:
    try:
        import reasoning_gym.factory as factory
    except ImportError:
        raise InputError(f"{PREFIX}{name} needs reasoning-gym. Install open-rl's reasoning-gym extra.") from None
    if name not in factory.DATASETS:
        raise InputError(f"reasoning-gym has no task {name}.{suggest(name, factory.DATASETS)}")
    try:
        return factory.create_dataset(name, **json.loads(options))
    except (AssertionError, TypeError, ValueError) as error:
        raise InputError(f"{PREFIX}{name} does not take these options: {first_line(error)}.") from None


def _runs_answers(kind: type) -> bool:
    """Whether scoring can reach `eval` or its like, through any function of the task's module."""
    tree = ast.parse(inspect.getsource(inspect.getmodule(kind)))  # type: ignore[arg-type]
    functions = [(node.name, ast.unparse(node)) for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    reached = {"score_answer"}
    sources = ""
    for _ in functions:
        sources = "\n".join(source for name, source in functions if name in reached)
        reached |= set(re.findall(r"(\w+)\(", sources))
    return bool(_RUNS_CODE.search(sources))


def gym_rows(source: str, split: str) -> list[dict[str, Any]]:
    name, *pairs = source.removeprefix(PREFIX).split(",")
    given = {key.strip(): yaml.safe_load(value) for key, _, value in (pair.partition("=") for pair in pairs)}
    if not isinstance(given.get("seed", 0), int):
        raise InputError(f"The seed of {source} must be a whole number.")
    options = json.dumps({"size": _SIZES[split], **given, "seed": _SEEDS[split] + int(given.get("seed", 0))})
    if _runs_answers(type(generator := task(name, options))):
        raise InputError(f"reasoning-gym scores {name} by running the model's answer as code. Choose another task.")
    return [
        {
            "prompt": entry["question"] + _ASK,
            "ground_truth": json.dumps({"task": name, "options": options, "index": index, "answer": entry["answer"]}),
            "verifier": "reasoning_gym",
        }
        for index, entry in enumerate(generator)
    ]
