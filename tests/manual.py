"""Runs a page's commands and snippets as they are written, but on a tiny model and for a step or two.

A fenced block under `<!-- file: NAME -->` is saved under that name, and one under `<!-- run -->` is run, in order.
Every other `open-rl train` command must at least have valid settings.
"""

import itertools
import re
import shlex
from pathlib import Path

import pytest

from open_rl.cli.flags import config_from
from open_rl.config import Config

BLOCK = re.compile(r"(?:<!-- (run|file: \S+) -->\n)?```(\w*)\n(.*?)```", re.DOTALL)


def commands(block):
    """Yields the arguments of each `open-rl` command, without any redirection."""
    for line in block.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words and words[0].endswith("open-rl"):
            yield list(itertools.takewhile(lambda word: word not in (">", "|"), words[1:]))


def has_examples(text):
    blocks = BLOCK.findall(text)
    return any(mark == "run" or (kind == "bash" and "open-rl train" in block) for mark, kind, block in blocks)


def shrink(config, model):
    name = str(config.model.model_name_or_path)
    if name.startswith("HuggingFaceTB/"):
        vars(config.model).update(model_name_or_path=str(model))
    if name.startswith(("HuggingFaceTB/", "runs/")):
        vars(config.run).update(num_training_steps=(config.run.num_training_steps or 0) // 10 + 1)
        vars(config.rollout).update(response_length=4)
        if not config.supervised.is_used:
            vars(config.rollout).update(num_unique_prompts_rollout=4)
        vars(config.episodes).update(pool_size=4 if config.episodes.is_used else None)
        for own in config.run.tasks.values():
            own.update({"response_length": 4} if "response_length" in own else {})


def run_examples(text, cli, model):
    """Works in the current folder."""
    check = Config.__post_init__

    def shrink_and_check(config):
        shrink(config, model)
        check(config)

    for mark, language, block in BLOCK.findall(text):
        if mark.startswith("file: "):
            Path(mark.removeprefix("file: ")).write_text(block)
        elif mark == "run":
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(Config, "__post_init__", shrink_and_check)
                run_block(language, block, cli, model)
        elif language == "bash":
            for command in commands(block):
                if command[0] == "train":
                    config_from(command[1:]).check_training()


def run_block(language, block, cli, model):
    if language == "python":
        block = block.replace('ModelSettings("HuggingFaceTB/SmolLM2-135M-Instruct")', f'ModelSettings("{model}")')
        exec(block, {"__name__": "__main__"})
    else:
        for command in commands(block):
            status, _, errors = cli(*command)
            assert status == 0, (command, errors)
