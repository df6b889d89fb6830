"""`open-rl data`"""

import json
import logging

from open_rl.cli.flags import describe_settings, parse_settings
from open_rl.config import PARTS, load_config
from open_rl.errors import InputError

log = logging.getLogger(__name__)


def describe_options() -> str:
    return "With a model, rows that are too long are dropped too.\n\n" + describe_settings([PARTS["data"]])


def run(arguments: list[str]) -> None:
    sources, settings = parse_settings(arguments)
    if not sources and "dataset_mixer_list" not in settings:
        raise InputError("data needs a source: a file, a folder or a hub id.")
    config = load_config(None, {"dataset_mixer_list": sources, **settings})

    from open_rl.data.chat import PromptEncoder, read_system_prompt, with_system_prompt
    from open_rl.data.examples import Examples
    from open_rl.data.mixer import parse_mixer
    from open_rl.rewards.selection import VerifierChoice
    from open_rl.terminal.display import reporting

    if config.model.model_name_or_path:
        from open_rl.data.prompts import PromptSet
        from open_rl.model.source import open_model

    data = config.data
    choice = VerifierChoice(config.reward)
    mix = parse_mixer(data.dataset_mixer_list, data.dataset_mixer_list_splits, "dataset_mixer_list", "train")
    with reporting():
        parts = [Examples(ingredient, data, lambda _: False) for ingredient in mix]
        # Prompts without any answers are for a reward function, which need not be named to look at them.
        needs_answer = (
            choice.needs_answer if any(part.column("has_answer").any() for part in parts) else lambda _: False
        )
        if config.model.model_name_or_path:
            parts = PromptSet(mix, PromptEncoder(open_model(config.model).tokenizer, data), data, needs_answer).parts
        else:
            data.refuse_unused(
                ["chat_template_name", "add_bos", "max_prompt_token_length"], "without model_name_or_path"
            )
            parts = [Examples(ingredient, data, needs_answer) for ingredient in mix]
            for part in parts:
                part.report()
        try:
            for part in parts:
                for place, task in part.distinct_tasks():
                    choice.check(task, place)
        except InputError as error:
            log.warning("Without a reward_fn, training would stop at this: %s", error)
    system = read_system_prompt(data)
    for part in parts:
        for example in (part[row] for row in part.rows[part.kept]):
            names = choice.names(example.verifier, example.usual_verifier) if config.reward.uses_verifiers else []
            verifier = names if isinstance(example.verifier, list) else next(iter(names), None)
            row = {
                "messages": with_system_prompt(example.messages, system),
                "ground_truth": example.ground_truth,
                "verifier": verifier,
            }
            print(json.dumps(row, default=str))
