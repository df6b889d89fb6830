"""`open-rl data`"""

import json
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from open_rl.cli.flags import describe_settings, parse_settings
from open_rl.config import PARTS, Config, load_config
from open_rl.config.notices import check_rows, tell_of_left_out, with_verls_verifier
from open_rl.config.tasks import TaskSettings
from open_rl.errors import InputError, naming
from open_rl.files.lookup import find_file

if TYPE_CHECKING:
    from open_rl.data.columns import Example
    from open_rl.rewards.selection import VerifierChoice

log = logging.getLogger(__name__)


def describe_options() -> str:
    about = (
        "A config file in place of SOURCE shows its tasks' rows. With a model, rows that are too long are dropped too."
        "\nWith --objective sft or dpo and a model, it shows which tokens are trained on."
    )
    return f"{about}\n\n{describe_settings([PARTS['data'], PARTS['supervised']])}"


def run(arguments: list[str]) -> None:
    sources, settings = parse_settings(arguments)
    if len(sources) == 1 and _is_a_config(sources[0]):
        config = load_config(sources[0], settings)
    else:
        config = load_config(None, {"dataset_mixer_list": sources, **settings})
    if not config.trained_tasks:
        raise InputError("data needs a source: a file, a folder or a hub id.")
    if not config.model.model_name_or_path:
        for_tokens = ("chat_template_name", "chat_template_kwargs", "add_bos", "max_prompt_token_length")
        if given := [name for name in for_tokens if name in settings]:
            config.data.refuse_unused(given, "without model_name_or_path")

    from open_rl.terminal.display import reporting

    if config.model.model_name_or_path:
        import open_rl.model.source  # noqa: F401  `reporting` quietens only the libraries that are imported by then.

    with reporting():
        tell_of_left_out(config)
        rows = _demonstrations(config) if config.supervised.is_used else _prompts(config)
    for row in rows:
        print(json.dumps(row, default=str))


def _demonstrations(config: Config) -> Iterator[dict[str, Any]]:
    from open_rl.cli.data_demonstrations import rows_to_show

    return rows_to_show(config)


def _prompts(config: Config) -> Iterator[dict[str, Any]]:
    from open_rl.data.holdout import leave_to_another_task

    read = [_TaskRows(config, task) for task in config.tasks]
    for rows in read:
        for other in read:
            if other is not rows and rows.task.data.hold_out_eval and other.task.data.hold_out_eval:
                leave_to_another_task(rows.parts, rows.use, other.eval_parts, other.use)
        with naming(rows.task.label):
            rows.drop_long_ones()
            rows.warn_of_unverifiable_ones()
    return (row for rows in read for row in rows.as_understood())


def _is_a_config(name: str) -> bool:
    path = find_file(name, "configs", ".yaml")
    return path is not None and path.suffix in (".yaml", ".yml")


class _TaskRows:
    """One task's rows, read as training reads them, but without loading any of the user's code."""

    def __init__(self, config: Config, task: TaskSettings) -> None:
        from open_rl.data.chat import PromptEncoder, read_system_prompt
        from open_rl.data.holdout import hold_out, read_parts
        from open_rl.data.sameness import RowUse
        from open_rl.environments.own_tasks import OwnTasks
        from open_rl.rewards.selection import VerifierChoice

        self.task = task
        self._room = encoder = None
        with naming(task.label):
            if config.model.model_name_or_path:
                from open_rl.model.source import open_model

                source = open_model(config.model)
                self._room = source.config.max_position_embeddings - task.rollout.response_length
                encoder = PromptEncoder(source.tokenizer, task.data, source.processor)
            self.use = RowUse(
                encoder,
                task.episodes.brings_prompts,
                shows_own_tools=not task.episodes.is_used,
                episode_of=lambda example: _choice_of(example, task),
                system_prompt=read_system_prompt(task.data),
            )
            self.parts, self.eval_parts = read_parts(task.data, own_tasks=OwnTasks(task.episodes).rows)
            traits = check_rows(task.data, self.parts, self.use.are_played)
            self._choice = VerifierChoice(with_verls_verifier(config, task.name, traits).task(task.name).reward)
            # Prompts without any answers are for a reward function, which need not be named to look at them.
            self._has_answers = any(part.column("has_answer").any() for part in self.parts)
            for part in self.parts + self.eval_parts:
                part.require(self._needs_answer, needs_prompt=not self.use.are_played)
            self.eval_parts += hold_out(self.parts, self.eval_parts, task.data, self.use)

    def _needs_answer(self, named: str | list[str] | None) -> bool:
        try:
            return self._has_answers and self._choice.needs_answer(named)
        except InputError:  # The verifier is unknown, which a warning will say.
            return False

    def drop_long_ones(self) -> None:
        from open_rl.data.prompts import PromptSet

        if self.use.encoder:
            # Making the set drops them from the parts, and reports that.
            PromptSet(self.parts, self.use.encoder, self._room, self.use.shows_own_tools)
        else:
            for part in self.parts:
                part.report()

    def warn_of_unverifiable_ones(self) -> None:
        if self.use.are_played and self.task.reward.verifies_by_default:
            return
        from open_rl.rewards.checked_truths import check_truths

        try:
            for part in self.parts:
                check_truths(part, self._choice)
        except InputError as error:
            log.warning("Without a reward_fn, training would stop at this: %s", error)

    def as_understood(self) -> Iterator[dict[str, Any]]:
        from open_rl.data.chat import with_system_prompt

        task = self.task
        is_for_a_function = task.reward.reward_fn or task.data.raw_reward_arguments
        for part in self.parts:
            for example in (part[row] for row in part.rows[part.kept]):
                verifier = _verifier_of(example, self._choice) if task.reward.uses_verifiers else None
                truth = example.truth_for.get(str(verifier), example.ground_truth)
                yield {
                    **({"task": task.name} if task.label else {}),
                    "messages": with_system_prompt(example.messages, self.use.system_prompt),
                    **({"images": [each.path for each in example.shown_pictures]} if example.pictures else {}),
                    "ground_truth": example.given_truth if is_for_a_function else truth,
                    "verifier": verifier,
                    **example.template_variables,
                }


def _choice_of(example: "Example", task: TaskSettings) -> tuple | None:
    """Stands in for what an episode takes from the row, which only the user's code could tell for sure."""
    choice = example.tool_choice
    if choice is None:
        return None
    tools = choice.tools if task.episodes.is_used else None
    taken = (tools, choice.environments)
    return taken if any(taken) else None


def _verifier_of(example: "Example", choice: "VerifierChoice") -> str | list[str] | None:
    try:
        names = choice.names(example.verifier, example.usual_verifier)
    except InputError:
        return example.verifier
    return names if isinstance(example.verifier, list) else next(iter(names), None)
