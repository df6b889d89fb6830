"""Fits a shipped recipe to the user's own data, where the recipe was written for a generated task."""

from collections.abc import Mapping
from typing import Any

from open_rl.config.names import EVAL_SETTINGS, SETTINGS
from open_rl.config.translation import Translation
from open_rl.data.mixer import parse_mixer
from open_rl.settings import convert, default_of

_OF_THE_TASK = (
    *("dataset_mixer_list_splits", "dataset_mixer_eval_list", "dataset_mixer_eval_list_splits"),
    *("max_prompt_token_length", "response_length", "eval_response_length", "per_turn_max_tokens", "max_steps"),
    # A generated task's prompts show how to call a tool, and other prompts do not.
    *("pass_tools_to_chat_template", "tool_parser_type"),
    "teacher_prompt_template",  # It speaks of the task's answers.
)


def fit_to_the_data(recipe: Mapping[str, Any], given: Translation) -> None:
    """Drops the eval data and the lengths of a `builtin:` task from `given`, if the run trains on anything else."""
    tasks = given.values.get("tasks", {})
    for task, recipes_own in given.files_tasks.items():
        if task in tasks and _has_other_data(recipes_own, [tasks[task]]):
            for name in _OF_THE_TASK:
                if name in recipes_own and tasks[task][name] == recipes_own[name]:
                    del tasks[task][name]
    if not _has_other_data(recipe, [given.values | own for own in tasks.values()] or [given.values]):
        return

    def is_the_recipes(name: str) -> bool:
        is_by_a_flag = given.origins.get(name) in given.overriding_flags
        return name in recipe and name not in given.overriding_values and not is_by_a_flag

    for name in filter(is_the_recipes, _OF_THE_TASK):
        given.values.pop(name, None)
    places = [given.values, *tasks.values()]
    if not any(each.get("dataset_mixer_eval_list") or each.get("holdout_share") for each in places):
        for name in filter(is_the_recipes, EVAL_SETTINGS):
            given.values.pop(name, None)
    if is_the_recipes("overlong_buffer_length"):
        # The penalty belongs to the algorithm, so it stays. DAPO's paper gives it a fifth of the length.
        length = given.setting("response_length", int, default_of(SETTINGS["response_length"]))
        given.values["overlong_buffer_length"] = max(1, length // 5)


def _has_other_data(recipe: Mapping[str, Any], tasks: list[dict[str, Any]]) -> bool:
    is_generated = any(_are_built_in(recipe.get("dataset_mixer_list")))
    return is_generated and not all(all(_are_built_in(task.get("dataset_mixer_list"))) for task in tasks)


def _are_built_in(data: Any) -> list[bool]:
    mix = parse_mixer(convert("dataset_mixer_list", data, list[Any]), [], "dataset_mixer_list", "train")
    return [isinstance(each.source, str) and each.source.startswith("builtin:") for each in mix]
