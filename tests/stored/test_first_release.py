"""What release 0.1.0 stored still opens whole. The expected values are that release's own."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from tests.support import ROOT, metrics_of, same_weights, traces_of, weights_of, without_times

STORED = ROOT / "tests" / "format_1"


@pytest.fixture(autouse=True)
def working_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))


@pytest.mark.slow
def test_it_resumes_from_its_own_config_and_ends_as_it_would_have(cli):
    status, _, errors = cli("train", "run/config.yaml")
    assert status == 0, errors
    assert "Resuming from run/checkpoints/step2" in errors and "Warning: The callback" not in errors
    # Another processor rounds differently, so numbers are close and not equal.
    for found, expected in zip(metrics_of("run"), without_times(metrics_of("unbroken")), strict=True):
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
    for step in (3, 4, 5):
        found, expected = ([row["completion_tokens"] for row in traces_of(run, step)] for run in ("run", "unbroken"))
        assert found == expected
    torch.testing.assert_close(weights_of("run/hf"), weights_of("unbroken"), atol=1e-4, rtol=0)


def test_its_checkpoint_exports_to_the_weights_that_it_exported_itself(cli):
    status, _, errors = cli("export", "run", "exported")
    assert status == 0, errors
    assert same_weights("exported", STORED / "run" / "hf_steps" / "step2")


def test_its_report_shows_its_curves_and_samples(cli):
    status, _, errors = cli("report", "run")
    assert status == 0, errors
    data = re.search(r'type="application/json"[^>]*>(.*?)</script>', Path("run/report.html").read_text())[1]
    (run,) = json.loads(data)["runs"]
    assert run["curves"]["scores"]["y"] == [row["scores"] for row in metrics_of("run")[1:]]
    assert run["curves"]["eval/scores"]["x"] == [0, 2]
    assert {group["step"] for group in run["groups"]} == {1, 2}


@pytest.mark.slow
def test_damage_to_its_after_step_file_is_seen_and_costs_no_weights(cli):
    path = Path("run/checkpoints/step2/after_step.pkl")
    path.write_bytes(path.read_bytes().replace(b"misses", b"kisses"))
    status, _, errors = cli("train", "run/config.yaml")
    assert status == 2 and "after_step.pkl has changed" in errors and "Its weights are" in errors
    path.unlink()
    assert cli("train", "run/config.yaml")[0] == 0
