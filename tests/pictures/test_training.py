"""Whole runs with pictures, against transformers on one sequence at a time."""

import json
import signal

import numpy as np
import pytest
import torch
from peft import PeftModel

import open_rl
from open_rl import InputError, Stopped
from open_rl.engines.embedded import kv_cache
from open_rl.model.kernels import cpu_attention
from open_rl.model.tree import build_tree
from open_rl.pictures.tokens import picture_ids
from tests import pretend_graphs, seeing, tiny, toy_pictures
from tests.support import (
    Gradients,
    Hook,
    assert_same_gradient,
    killed,
    metrics_of,
    rows_of,
    same_weights,
    traces_of,
    weights_of,
)

each_family = pytest.mark.parametrize("family", seeing.FAMILIES)
SLIDES = {"environment_factory": f"{seeing.CODE}:Slides", "reward_fn": [], "per_turn_max_tokens": 4}


def tower_passes(counts):
    return Hook("post_step", lambda trainer: counts.append(trainer.train_module.model.vision.passes))


@pytest.mark.parametrize("family", [*seeing.FAMILIES, pytest.param("qwen3_5_moe", marks=pytest.mark.slow)])
@pytest.mark.parametrize("trains_tower", [False, True])
def test_tokens_logprobs_and_gradient_are_those_of_transformers(
    see, vision_model, rows, monkeypatch, family, trains_tower
):
    if trains_tower:  # Pictures then straddle tiles and blocks, and groups spill over several rows.
        monkeypatch.setattr(kv_cache, "_TILE_TOKENS", 7)
        monkeypatch.setattr(cpu_attention, "_LARGE_BLOCK", 7)
    gradients, passes = Gradients(), []
    settings = {"train_vision_tower": True, "pack_length": 16, "gradient_checkpointing": True} if trains_tower else {}
    folder = see(family, **settings, callbacks={"gradients": gradients, "passes": tower_passes(passes)})
    samples = traces_of(folder, 1)
    assert all(sample["trained_tokens"] for sample in samples)
    expected = seeing.policy_gradient(seeing.load_reference(vision_model(family)), samples, rows[1], trains_tower)
    assert_same_gradient(gradients[1], expected, 2e-5)
    # There are three pictures. One of them is in two groups, which may be far apart among the rows.
    assert passes == [6 if trains_tower else 3]


@each_family
def test_a_picture_that_arrives_in_a_later_turn(see, vision_model, tmp_path, family):
    gradients = Gradients()
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "play. "}])
    settings = {"num_unique_prompts_rollout": 1, "response_length": 400, "dataset_mixer_list": [data]}
    folder = see(family, **SLIDES, **settings, callbacks={"gradients": gradients})
    samples = traces_of(folder, 1)
    first = [seeing.user("play. ", toy_pictures.slide(0), "look")]
    assert samples[0]["prompt_tokens"] == seeing.processors_tokens(vision_model(family), first)
    assert_same_gradient(gradients[1], seeing.check_episodes(seeing.load_reference(vision_model(family)), samples))


def test_the_gpus_step_of_decoding_has_the_positions_after_a_picture(see, vision_model, rows, monkeypatch):
    pretend_graphs.install(monkeypatch)
    samples = traces_of(see("qwen3_5"), 1)
    assert pretend_graphs.Recorder.replays > 4
    seeing.policy_gradient(seeing.load_reference(vision_model("qwen3_5")), samples, rows[1])


def test_two_pictures_whose_first_ids_agree_share_no_token():
    one, two = picture_ids("a", [3]), picture_ids("b", [3])
    tree = build_tree([[5, *one, 6], [5, one[0], *two[1:], 6], [5, *one, 7]])
    assert len(tree) == 1 + 3 + 2 + 3 + 1 and len(np.intersect1d(*tree.paths[:2])) == 1


@pytest.mark.slow_after_first_case
@each_family
def test_a_trained_tower_is_exported_and_goes_on_from_a_checkpoint(see, vision_model, rows, cli, tmp_path, family):
    options = {"qwen3_5": {"max_pixels": 512}, "idefics3": {"do_image_splitting": False}}.get(family, {})
    folder = see(family, train_vision_tower=True, num_training_steps=2, save_freq=1, mm_processor_kwargs=options)
    # The export's own processor and weights give the tokens and log-probs of the next step.
    seeing.policy_gradient(seeing.load_reference(folder / "hf_steps" / "step1"), traces_of(folder, 2), rows[1])
    before, after = weights_of(vision_model(family)), weights_of(folder / "hf")
    assert before.keys() == after.keys()
    assert all(not torch.equal(before[name], after[name]) for name in before if "patch_embed" in name)
    assert cli("export", folder, tmp_path / "again")[0] == 0 and same_weights(tmp_path / "again", folder / "hf")

    later = see(family, model_name_or_path=folder / "checkpoints" / "step2")
    seeing.policy_gradient(seeing.load_reference(folder / "hf"), traces_of(later, 1), rows[1])
    frozen = weights_of(later / "hf")
    assert all(torch.equal(frozen[name], after[name]) for name in after if "patch_embed" in name)
    with pytest.raises(InputError, match="train_vision_tower"):
        see(family, resume_from_checkpoint=folder, mm_processor_kwargs=options, num_training_steps=3)


@pytest.mark.slow_after_first_case
@each_family
def test_an_adapter_loads_in_peft_and_merges(see, vision_model, rows, family):
    passes = []
    exporting = Hook("post_step", lambda trainer: trainer.export_adapter(trainer.work_dir / "first"), at=1)
    callbacks = {"export": exporting, "passes": tower_passes(passes)}
    folder = see(family, use_peft=True, num_training_steps=2, save_freq=1, beta=0.1, callbacks=callbacks)
    adapted = PeftModel.from_pretrained(seeing.load_reference(vision_model(family)), folder / "first")
    for model in (adapted.merge_and_unload(), seeing.load_reference(folder / "hf_steps" / "step1")):
        seeing.policy_gradient(model.requires_grad_(), traces_of(folder, 2), rows[1])
    assert passes == [3, 3]


def test_a_reference_and_a_critic_share_the_frozen_tower(see):
    passes = []
    folder = see(beta=0.1, advantage_estimator="gae", callbacks={"passes": tower_passes(passes)})
    assert passes == [3] and metrics_of(folder)[-1]["objective/kl_avg"] == pytest.approx(0, abs=1e-6)


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("settings", [{"train_vision_tower": True}, {**SLIDES, "response_length": 400}])
def test_a_run_resumes_exactly_also_between_two_updates(see, tmp_path, settings):
    settings = {**settings, "num_training_steps": 3, "num_mini_batches": 2, "checkpoint_state_freq": 1}
    stop = Hook("pre_step", lambda trainer: signal.raise_signal(signal.SIGTERM), at=2)
    for callbacks in ({"stop": stop}, killed("pre_step", 3)):
        with pytest.raises(Stopped):
            see(**settings, output_dir=tmp_path / "cut", callbacks=callbacks)
    assert same_weights(see(**settings, output_dir=tmp_path / "cut") / "hf", see(**settings) / "hf")


def answer(text):
    return [{"role": "assistant", "content": [{"type": "text", "text": text}]}]


def answers_logprob(model, folder, messages, text):
    """The template's own rendering of the answer, up to the token that ends the turn."""
    prompt = seeing.processors_tokens(folder, messages)
    whole = seeing.processor_of(folder).apply_chat_template([*messages, *answer(text)], tokenize=True)[0]
    completion = [int(token) for token in whole[len(prompt) :]]
    return seeing.plain_logprobs(model, prompt, completion[: completion.index(0) + 1], seeing.images_in(messages))


def demonstrations(rows, name, **columns):
    given = [row | {"prompt": [{"role": "user", "content": row["prompt"]}], **columns} for row in rows_of(rows[0])]
    return {"dataset_mixer_list": [tiny.write_rows(rows[0].with_name(name), given)], "train_batch_size": 4}


@pytest.mark.slow_after_first_case
@each_family
def test_sft(vision_model, rows, tmp_path, family):
    folder, gradients = vision_model(family), Gradients()
    settings = {"model_name_or_path": folder, "objective": "sft", "train_vision_tower": True, "output_dir": tmp_path}
    open_rl.fit(**settings, **demonstrations(rows, "sft.jsonl", completion=answer("a cat")), callbacks={"g": gradients})
    model = seeing.load_reference(folder)
    (-torch.cat([answers_logprob(model, folder, messages, "a cat") for messages in rows[1]]).mean()).backward()
    assert_same_gradient(gradients[1], seeing.gradients_of(model, with_tower=True), 2e-5)


@pytest.mark.slow_after_first_case
@each_family
def test_dpo(vision_model, rows, tmp_path, family):
    folder, gradients = vision_model(family), Gradients()
    settings = {"model_name_or_path": folder, "objective": "dpo", "dpo_beta": 0.5, "output_dir": tmp_path}
    pairs = demonstrations(rows, "dpo.jsonl", chosen=answer("a cat"), rejected=answer("no"))
    open_rl.fit(**settings, **pairs, callbacks={"g": gradients})
    model = seeing.load_reference(folder)
    for messages in rows[1]:
        chosen, rejected = (answers_logprob(model, folder, messages, text).sum() for text in ("a cat", "no"))
        margin = chosen - rejected
        (-torch.nn.functional.logsigmoid(0.5 * (margin - margin.detach())) / 4).backward()
    assert_same_gradient(gradients[1], seeing.gradients_of(model), 2e-5)


def test_an_sft_runs_eval_samples_with_the_pictures_and_its_lines_are_data(vision_model, rows, tmp_path, cli):
    settings = demonstrations(rows, "scored.jsonl", completion=answer("7"), answer="7", dataset="gsm8k")
    settings |= {"model_name_or_path": vision_model(), "objective": "sft", "response_length": 4}
    open_rl.fit(**settings, dataset_mixer_eval_list=settings["dataset_mixer_list"], output_dir=tmp_path / "run")
    lines = rows_of(tmp_path / "run" / "evals" / "step1.jsonl")
    expected = [seeing.processors_tokens(vision_model(), messages) for messages in rows[1]]
    assert [line["prompt_tokens"] for line in lines] == expected

    good = [line | {"correct": True, "finish_reason": "stop", "completion": "7"} for line in lines[:3]]
    data = tiny.write_rows(tmp_path / "good.jsonl", good)
    status, output, errors = cli("data", data, "--objective", "sft", "--model_name_or_path", vision_model())
    assert status == 0, errors
    for line, prompt in zip(output.splitlines(), expected[:3], strict=True):
        assert json.loads(line)["sequences"][0]["tokens"][: len(prompt)] == prompt


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train_vision_tower": True, "use_peft": True}, "adapter cannot hold"),
        ({"train_vision_tower": True, "beta": 0.1, "ref_policy_update_freq": 1}, "only the text part follows"),
        ({"train_vision_tower": True, "ignore_images": True}, "train_vision_tower .*no row has a picture"),
        ({"mm_processor_kwargs": {"do_image_spliting": False}}, "Did you mean do_image_splitting"),
        ({"mm_processor_kwargs": {"size": 512}}, "size must be like"),
    ],
)
def test_settings_that_cannot_hold_are_refused(see, settings, message):
    with pytest.raises(InputError, match=message):
        see(**settings)


def test_a_model_without_a_tower_is_refused_pictures(see, tiny_model, fit):
    with pytest.raises(InputError, match=r"row 1: .*reads only text.*ignore_images"):
        see(model_name_or_path=tiny_model())
    with pytest.raises(InputError, match=r"train_vision_tower .*reads only text"):
        fit(train_vision_tower=True)


def test_a_run_without_pictures_never_loads_the_tower(fit, vision_model):
    loaded = []
    note = Hook("post_step", lambda trainer: loaded.append("_module" in vars(trainer.train_module.model.vision)))
    fit(model_name_or_path=vision_model(), num_training_steps=1, callbacks={"note": note})
    assert loaded == [False]
