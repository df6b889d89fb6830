"""The manual's commands for the two libraries, with a tiny model."""

import re

import pytest

from tests.libraries.support import LIBRARIES, python_of
from tests.libraries.test_openenv import serving
from tests.manual import commands
from tests.support import ROOT, traces_of

pytestmark = pytest.mark.libraries


@pytest.mark.parametrize("library", ["openenv", "verifiers"])
def test_the_manuals_command_trains(library, cli, speaker, tmp_path, monkeypatch):
    def train(*replacements):
        command = next(command for command in commands(block) if f"{library}:" in " ".join(command))
        for given, ours in replacements:
            command[command.index(given)] = ours
        small = ["--num_training_steps", 1, "--num_unique_prompts_rollout", 2, "--num_samples_per_prompt_rollout", 2]
        model = ["--model_name_or_path", speaker(["DOWN", "UP"], ends_turns=False), "--per_turn_max_tokens", 1]
        status, _, errors = cli(*command, *small, *model, "--save_traces", "--output_dir", tmp_path / "run")
        assert status == 0, errors

    block = "".join(
        re.findall(
            r"<!-- run with the libraries -->\n```bash\n(.*?)```",
            (ROOT / "docs/reference/libraries.md").read_text(),
            re.S,
        )
    )
    if library == "openenv":
        with serving("grid_world_env") as url:
            train(("openenv:http://127.0.0.1:8000", f"openenv:{url}"))
    else:
        monkeypatch.chdir(LIBRARIES / "verifiers/repository/environments/scratchpad")
        train(("verifiers-venv/bin/python", python_of("verifiers")))
    assert [sample.get("failure") for sample in traces_of(tmp_path / "run", 1)] == [None] * 4
