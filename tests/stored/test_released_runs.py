"""What the releases stored still opens whole. The expected values are those releases' own."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import open_rl
from open_rl import InputError
from open_rl.config import SETTINGS, load_config
from open_rl.run.opening import kept_defaults
from tests import tiny
from tests.served import lessons, logprobs_of, sample, serving, train
from tests.stand_in_vllm import StandInVLLM
from tests.support import metrics_of, same_weights, traces_of, weights_of, without_times

# By case, the step of its last checkpoint.
SYNCHRONOUS = dict.fromkeys(["between_updates", "lora", "critic", "teacher", "episodes", "callbacks", "stage"], 2)
SYNCHRONOUS |= dict.fromkeys(["finished", "like_trl", "like_verl"], 2)
CORRECTED = {"0.1.0/corrected_rows": 2, "0.2.0/corrected_rows": 4}
RUNS = [*(f"0.2.0/{case}" for case in [*SYNCHRONOUS, "two_learners", "asynchronous"]), *CORRECTED]


def command(**changes):
    return json.loads(Path("command.json").read_text()) | changes


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def report_of(folder):
    page = Path(folder, "report.html").read_text()
    return json.loads(re.search(r'type="application/json"[^>]*>(.*?)</script>', page)[1])


def assert_went_on_as_its_release_did():
    # Another processor rounds differently, so numbers are close and not equal.
    for found, expected in zip(metrics_of("run"), without_times(metrics_of("next")), strict=True):
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
    for step in (3, 4) if Path("next/traces").exists() else ():
        for found, expected in zip(traces_of("run", step), traces_of("next", step), strict=True):
            for name in ("prompt_tokens", "completion_tokens", "reward", "extras", "conversation"):
                assert found.get(name) == expected.get(name)
            for name in expected.keys() & {"advantage", "advantages", "trained_tokens"}:
                assert found[name] == pytest.approx(expected[name], abs=1e-3)
    torch.testing.assert_close(weights_of("run/hf"), weights_of("next/hf"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", [*SYNCHRONOUS, pytest.param("two_learners", marks=pytest.mark.slow)])
@pytest.mark.slow_after_first_case
def test_the_same_command_goes_on_as_its_release_did(unpack, case):
    unpack(f"0.2.0/{case}")
    stored = {name: Path("run", name).read_bytes() for name in ("run.json", "config.yaml")}
    (checkpoint,) = Path("run/checkpoints").iterdir()
    before = files_in(checkpoint)

    open_rl.fit(**command(keep_last_n_checkpoints=-1))

    assert_went_on_as_its_release_did()
    changed = {change["name"] for change in report_of("run")["runs"][0]["changes"]}
    others = {"finished": ["num_training_steps"], "teacher": ["A teacher's other token for the end of a turn"]}
    assert changed == {"open-rl", *others.get(case, [])}
    assert {name: Path("run/format_1", name).read_bytes() for name in stored} == stored
    assert "+" in checkpoint.name or files_in(checkpoint) == before


@pytest.mark.parametrize(
    "case", ["mix", "dpo", "between_updates", "lora", "critic", "teacher", "episodes", "callbacks"]
)
@pytest.mark.slow_after_first_case
def test_a_run_of_format_2_goes_on_as_its_release_did(unpack, case):
    unpack(f"0.3.0/{case}")
    open_rl.fit(**command())
    assert_went_on_as_its_release_did()


@pytest.mark.parametrize("case", ["between_updates", "lora", "episodes", "like_trl", "like_verl"])
@pytest.mark.slow_after_first_case
def test_its_own_config_goes_on_too(unpack, cli, case):
    unpack(f"0.2.0/{case}")
    status, _, errors = cli("train", "run/config.yaml")
    assert status == 0 and "Warning" not in errors, errors
    assert_went_on_as_its_release_did()


def test_the_checkpoint_of_two_learners_goes_on_with_one(unpack):
    unpack("0.2.0/two_learners")
    open_rl.fit(**command(num_learners_per_node=[1]))
    torch.testing.assert_close(weights_of("run/hf"), weights_of("next/hf"), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_an_asynchronous_run_trains_on_the_groups_that_were_overtaken(unpack):
    unpack("0.2.0/asynchronous")
    with StandInVLLM(Path("model")).serving() as url:
        open_rl.fit(**command(vllm_server_urls=[url]))

    # Which groups share a step depends on timing. Which are trained on does not.
    def rows(folder):
        return sorted(each["row"] for step in range(1, 6) for each in traces_of(folder, step))

    assert rows("run") == rows("next")
    assert [row["episode"] for row in metrics_of("run")] == [row["episode"] for row in metrics_of("next")]


def test_an_asynchronous_run_that_trained_in_order_still_does(unpack):
    unpack("0.2.0/asynchronous")
    # As that release wrote it down where the setting was not given.
    stored = Path("run/config.yaml")
    stored.write_text(stored.read_text().replace("max_off_policy_steps: 4", "max_off_policy_steps: null"))
    settings = command(vllm_server_urls=["http://127.0.0.1:9"], max_off_policy_steps=None)
    del settings["max_off_policy_steps"]
    config = load_config(None, settings)
    assert config.rollout.most_steps_stale == 8
    assert config.with_defaults(kept_defaults(config)).rollout.most_steps_stale == 2
    assert load_config(stored).rollout.most_steps_stale == 2


@pytest.mark.parametrize("name", RUNS)
def test_it_exports_and_reports_without_changing_a_file(unpack, cli, name):
    unpack(name)
    before = files_in("run")
    moved_base = ["--model_name_or_path", "model"] if name.endswith(("lora", "like_verl")) else []
    status, _, errors = cli("export", "run", "exported", *moved_base)
    assert status == 0, errors
    torch.testing.assert_close(weights_of("exported"), weights_of("next/exported"), atol=1e-6, rtol=0)

    assert cli("report", "run")[0] == 0
    report = report_of("run")
    scores = [row["scores"] for row in metrics_of("run") if "scores" in row]
    assert report["runs"][0]["curves"]["scores"]["y"] == pytest.approx(scores, rel=1e-3)
    assert [rows["model_dtype"] for rows in report["settings"].values() if "model_dtype" in rows] == [["float32"]]
    assert files_in("run").items() >= before.items()


def test_a_finished_run_is_returned_as_it_is_and_refuses_other_settings(unpack):
    unpack("0.2.0/finished")
    before = files_in("run")
    assert open_rl.fit(**command(num_training_steps=2)).metrics == metrics_of("run")[-1]
    with pytest.raises(InputError, match=r"temperature was 1\.0, and is now 0\.5"):
        open_rl.fit(**command(num_training_steps=2, temperature=0.5))
    assert files_in("run") == before


@pytest.mark.parametrize(("name", "saved"), CORRECTED.items())
@pytest.mark.slow_after_first_case
def test_rows_that_0_1_0_misread_go_on_corrected_and_that_is_said_once(unpack, cli, name, saved):
    unpack(name)
    assert {each["ground_truth"] for each in traces_of("run", saved)} == {"2"}
    status, _, errors = cli("train", "run/config.yaml", "--num_training_steps", saved + 1)
    assert status == 0 and errors.count("reads the same rows more correctly") == 1, errors
    status, _, errors = cli("train", "run/config.yaml", "--num_training_steps", 6)
    assert status == 0 and "more correctly" not in errors, errors
    for found, expected in zip(traces_of("run", 6), traces_of("next", 6), strict=True):
        assert found["ground_truth"] == f"{expected['row']}, 2" or expected["row"] == 2
    # This run's reward does not read the ground truth.
    torch.testing.assert_close(weights_of("run/hf"), weights_of("next/hf"), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "file"), [("0.1.0/corrected_rows", "boxes.jsonl"), ("0.2.0/teacher", "train.jsonl")])
def test_other_rows_are_still_refused(unpack, name, file):
    unpack(name)
    tiny.write_rows(Path(file), tiny.questions(range(30, 36)))
    with pytest.raises(InputError, match="dataset_mixer_list was"):
        open_rl.fit(**command())


def test_other_data_is_not_taken_for_rows_that_0_1_0_misread(unpack):
    unpack("0.1.0/corrected_rows")
    tiny.write_rows(Path("other.jsonl"), [{"prompt": "a", "final_answer": "b"}])
    with pytest.raises(InputError, match="dataset_mixer_list was"):
        open_rl.fit(**command(dataset_mixer_list="other.jsonl"))


def test_another_template_or_other_stop_ids_are_refused_although_0_2_0_did_not_record_them(unpack):
    unpack("0.2.0/lora")
    template = Path("model/chat_template.jinja")
    text = template.read_text()
    template.write_text(text + "{% if messages | length > 5 %}!{% endif %}")
    with pytest.raises(InputError, match="chat_template_name was"):
        open_rl.fit(**command())
    template.write_text(text)
    Path("model/generation_config.json").write_text(json.dumps({"eos_token_id": [tiny.EOS, 9]}))
    with pytest.raises(InputError, match="stop ids was"):
        open_rl.fit(**command())


@pytest.mark.parametrize("output_dir", ["run", None])
@pytest.mark.slow_after_first_case
def test_it_keeps_its_defaults_when_a_release_changes_them(unpack, monkeypatch, output_dir):
    unpack("0.2.0/between_updates")
    if output_dir is None:
        Path("runs").mkdir()
        Path("run").rename("runs/open_rl")
        Path("run").symlink_to("runs/open_rl")
    with changed_defaults(monkeypatch, temperature=0.5, clip_higher=0.01, max_prompt_token_length=3):
        assert load_config().rollout.temperature == 0.5
        open_rl.fit(**command(output_dir=output_dir))
        assert_went_on_as_its_release_did()
        # Its new record keeps them too.
        open_rl.fit(**command(output_dir=output_dir, num_training_steps=5))
        assert {each["temperature"] for each in traces_of("run", 5)} == {1.0}
        fresh = open_rl.fit(**command(output_dir=None, max_prompt_token_length=256, num_training_steps=1))
        assert {each["temperature"] for each in traces_of(fresh.output_dir, 1)} == {0.5}


@contextlib.contextmanager
def changed_defaults(monkeypatch, **defaults):
    from open_rl.config import PARTS

    with monkeypatch.context() as patch:
        for name, value in defaults.items():
            (part,) = (each for each in PARTS.values() if name in each.__dataclass_fields__)
            patch.setattr(SETTINGS[name], "default", value)
            fields = part.__dataclass_fields__
            pairs = zip(fields, part.__init__.__defaults__, strict=True)
            patch.setattr(part.__init__, "__defaults__", tuple(value if each == name else old for each, old in pairs))
        yield


def test_a_config_from_a_laptop_leaves_a_gpu_its_own_choices(unpack):
    unpack("0.2.0/lora")
    config = load_config("run/config.yaml")
    assert (config.model.model_dtype, config.learner.compile_model, config.engine.engine) == (None, None, None)
    stored = yaml.safe_load(Path("run/config.yaml").read_text())
    Path("chosen.yaml").write_text(yaml.safe_dump(stored | {"model_dtype": "bfloat16"}))
    assert load_config("chosen.yaml").model.model_dtype == "bfloat16"


@pytest.mark.slow
def test_a_run_that_lies_among_its_checkpoints_goes_on_in_a_folder_that_lasts(unpack, cli):
    """The launch scripts of 0.2.0 gave one folder as both."""
    unpack("0.2.0/callbacks")
    expiring = Path(shutil.move("run", "tmp-3m/run"))
    (expiring / "checkpoints" / "step2").rename(expiring / "step2")
    (expiring / "checkpoints").rmdir()
    for path in (expiring / "run.json", expiring / "step2" / "open_rl.json"):
        places = dict.fromkeys(["output_dir", "checkpoint_dir"], str(expiring.resolve()))
        path.write_text(json.dumps(json.loads(path.read_text()) | places))
    before = files_in(expiring / "traces")

    open_rl.fit(**command(checkpoint_state_dir=expiring))

    assert_went_on_as_its_release_did()
    assert files_in(expiring / "traces") == before and not (expiring / "hf").exists()
    assert cli("export", "run", "exported")[0] == 0 and same_weights("exported", "run/hf")
    stage = open_rl.fit(**command(output_dir="stage", resume_from_checkpoint="run", num_training_steps=5))
    assert metrics_of(stage.output_dir)[-1]["step"] == 5
    shutil.rmtree(expiring)
    assert open_rl.fit(**command(checkpoint_state_dir=expiring)).model_dir == Path("run/hf")


@pytest.mark.slow
def test_the_servers_checkpoints_load_and_train_on(unpack):
    unpack("0.2.0/server")
    stored = json.loads(Path("next/server.json").read_text())
    with serving("model", Path("run")) as served, served.client() as service:
        client = service.create_training_client_from_state_with_optimizer(stored["state"]).result()
        assert logprobs_of(client) == pytest.approx(stored["logprobs"], abs=1e-4)
        assert logprobs_of(train(client, lessons())) == pytest.approx(stored["logprobs_a_step_later"], abs=1e-4)
        assert len(sample(service.create_sampling_client(stored["sampler"]).result())) == 4
