"""The manual's commands and snippets. They run as written, but on a tiny model and for two steps.

A fenced block under `<!-- file: NAME -->` is saved under that name, and one under `<!-- run -->` is run, in order.
Every other `open-rl train` command must at least have valid settings.
"""

import re
import shlex

import pytest

from open_rl.cli.flags import config_from
from open_rl.config import SETTINGS, Config
from open_rl.config.open_instruct import FLAGS as THEIR_FLAGS
from open_rl.config.peers import COUNTERPARTS
from open_rl.config.trl import FLAGS as TRLS_FLAGS
from open_rl.environments.settings import PARSERS
from scripts import write_settings_page
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- (run|file: \S+) -->\n)?```(\w*)\n(.*?)```", re.DOTALL)


def commands(block):
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines())
    return [words[1:] for words in lines if words and words[0].endswith("open-rl")]


def has_examples(page):
    blocks = BLOCK.findall(page.read_text())
    return any(mark == "run" or (kind == "bash" and "open-rl train" in block) for mark, kind, block in blocks)


@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=lambda page: page.name)
@pytest.mark.slow_after_first_case
def test_the_pages_examples_work(page, cli, tiny_model, tmp_path, monkeypatch):
    def shrink(config):
        if str(config.model.model_name_or_path).startswith("HuggingFaceTB/"):
            vars(config.model).update(model_name_or_path=str(tiny_model()))
            vars(config.run).update(num_training_steps=(config.run.num_training_steps or 0) // 10 + 1)
            vars(config.rollout).update(response_length=4)
            if not config.supervised.is_used:
                vars(config.rollout).update(num_unique_prompts_rollout=4)
            vars(config.episodes).update(pool_size=4 if config.episodes.is_used else None)
            for own in config.run.tasks.values():
                own.update({"response_length": 4} if "response_length" in own else {})
        check(config)

    check = Config.__post_init__
    monkeypatch.chdir(tmp_path)
    for mark, language, block in BLOCK.findall(page.read_text()):
        if mark.startswith("file: "):
            (tmp_path / mark.removeprefix("file: ")).write_text(block)
        elif mark == "run":
            with monkeypatch.context() as patch:
                patch.setattr(Config, "__post_init__", shrink)
                if language == "python":
                    block = block.replace(
                        'ModelSettings("HuggingFaceTB/SmolLM2-135M-Instruct")', f'ModelSettings("{tiny_model()}")'
                    )
                    exec(block, {"__name__": "__main__"})
                for command in commands(block) if language == "bash" else ():
                    status, _, errors = cli(*command)
                    assert status == 0, (command, errors)
        elif language == "bash":
            for command in commands(block):
                if command[0] == "train":
                    config_from(command[1:]).check_training()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flags_exist(page):
    text = page.read_text()
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!https?:)([^)]+)\)", text)):
        headings = re.findall(r"^#+ (.*)", (page.parent / target if target else page).read_text(), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ]
    families = ("vllm_", "eval_", "reward_", "rho_", "critic_", "llm_judge_", "checkpoint_", "num_", "fsdp_")
    assert {name for name in re.findall(r"`(\w+)`", text) if name.startswith(families)} <= {
        *SETTINGS,
        *PARSERS,
        *(THEIR_FLAGS if page.name == "open-instruct.md" else ()),
        *(TRLS_FLAGS if page.name == "trl-and-verl.md" else ()),
        *(
            name
            for each in COUNTERPARTS
            for name in f"{each.trl} {each.verl}".split()
            if page.name == "trl-and-verl.md"
        ),
        "num_steps_off_policy",
        "reward_model",
    }


def test_the_settings_page_is_current():
    assert write_settings_page.PAGE.read_text() == write_settings_page.page(), "run scripts/write_settings_page.py"


def test_the_metrics_page_names_every_metric_of_a_run(fit, eval_data):
    result = fit(num_training_steps=1, beta=0.1, dataset_mixer_eval_list=eval_data, advantage_estimator="gae")
    page = (ROOT / "docs" / "metrics.md").read_text()
    patterns = []
    for row in re.findall(r"^\| (`.*?) \|", page, re.MULTILINE):
        names = re.findall(r"`([^`]+)`", row)
        endings = "|".join(["", *(name for name in names if name.startswith("_"))])
        patterns += [re.sub(r"[A-Z][A-Z_]*[A-Z]|K$|\.\.\.", ".+", name) + f"({endings})" for name in names]
    unnamed = {name for name in result.metrics if not any(re.fullmatch(pattern, name) for pattern in patterns)}
    assert unnamed == {"step"}
