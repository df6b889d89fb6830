"""The `ifeval` verifier: the share of a row's checkable instructions that the response follows."""

import ast
import functools
import inspect
import json
import re
from typing import Any

from open_rl.data.sections import tagged_answer, without_thinking
from open_rl.errors import suggest
from open_rl.rewards.ifeval import func_name, paper, training

CHECKS = paper.CHECKS | training.CHECKS | func_name.CHECKS
_TEXTS_TO_COPY = {"prompt_to_repeat", "original_prompt"}
_FEWEST_WORDS_OF_A_COPY = 5  # Fewer may be in any answer.
_RELATIONS = ("less than", "at least")


@functools.lru_cache(4096)
def instructions(ground_truth: str) -> list[functools.partial[bool]]:
    """Reads open-instruct's form: a list whose first item holds parallel lists `instruction_id` and `kwargs`.

    An older row is one object, with a `func_name` and that check's arguments.
    """
    content: Any = ground_truth
    try:
        for _ in range(3):  # The object may be within text, within a list, within text.
            if isinstance(content, str):
                content = _literal(content)
            if isinstance(content, list):
                content = content[0]
        if "func_name" in content:
            arguments = {name: value for name, value in content.items() if name != "func_name"}
            content = {"instruction_id": [content["func_name"]], "kwargs": [arguments]}
        kinds = content.get("instruction_id") or content["instruction_id_list"]
        pairs = [(kind, dict(given or {})) for kind, given in zip(kinds, content["kwargs"], strict=True)]
        if not pairs:
            raise ValueError("no instructions")
    except (ValueError, SyntaxError, LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError(
            f"an ifeval ground truth holds parallel lists instruction_id and kwargs, or a func_name, "
            f"but got {ground_truth!r:.80}"
        ) from None
    return [_bind(kind, given) for kind, given in pairs]


def _literal(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(text)


def _bind(kind: str, given: dict[str, Any]) -> functools.partial[bool]:
    """Returns the check of this kind with its arguments, or raises ValueError if they do not fit it."""
    arguments = {name: value for name, value in given.items() if value is not None}
    if kind not in CHECKS:
        raise ValueError(f"ifeval has no instruction {kind}.{suggest(str(kind), CHECKS)} Filter such rows out")
    parameters = list(inspect.signature(CHECKS[kind]).parameters.values())[1:]
    names = [parameter.name for parameter in parameters]
    needed = {parameter.name for parameter in parameters if parameter.default is parameter.empty}
    if not needed <= arguments.keys() <= set(names):
        raise ValueError(f"{kind} takes {names}, but got {arguments!r:.120}")
    for name, value in arguments.items():
        choices = _choices_for(name)
        if choices and value not in choices:
            raise ValueError(f"{kind} takes {name} from {choices}, but got {value!r:.80}")
    return functools.partial(CHECKS[kind], **arguments)


def _choices_for(argument: str) -> tuple[str, ...] | None:
    if "relation" in argument:
        return _RELATIONS
    return func_name.QUANTIFIERS if argument == "quantifier" else None


def followed_share(completion: str, ground_truth: str, question: str = "") -> float:
    """Returns the share of the instructions that the completion follows.

    A question holds the very words and marks that it asks for, so a copy of it must not count as following it.
    """
    checks = instructions(ground_truth)
    text = without_thinking(completion)
    if text.lstrip().startswith("<answer>") and text.rstrip().endswith("</answer>") and text.count("<answer>") == 1:
        text = tagged_answer(text) or ""
    text = text.strip()
    asks_for_a_copy = any(_TEXTS_TO_COPY & check.keywords.keys() for check in checks)
    own = text if asks_for_a_copy else _without_copies(text, question)
    if not own:
        return 0.0
    return sum(check(text) and (own == text or check(own)) for check in checks) / len(checks)


def _without_copies(text: str, question: str) -> str:
    """Removes each copy of the question: its words in their order, whatever their case and the marks between them."""
    words = re.findall(r"[^\W_]+", question)
    if len(words) < _FEWEST_WORDS_OF_A_COPY:
        return text
    rest, copies = re.subn(r"[\W_]+".join(map(re.escape, words)), "", text, flags=re.IGNORECASE)
    if copies and not re.search(r"[^\W_]", rest):  # Only the copies' punctuation is left.
        return ""
    return rest.strip()
