"""TRL's users bring their flags and YAML files."""

import dataclasses
import os
import signal

import pytest
import yaml

from open_rl import InputError, Stopped
from open_rl.cli.flags import config_from
from open_rl.config import SETTINGS, load_config
from open_rl.config.trl.flags import FLAGS, SAME_HERE
from tests import tiny
from tests.support import Hook, metrics_of, same_weights, steps_in


def like(flags="", file=None):
    return config_from([*([str(file)] if file else []), "--like", "trl", *flags.split()])


def assert_has(config, expected):
    assert {name: config.values()[name] for name in expected} == expected


def test_every_flag_of_trls_script_is_known():
    from trl import DatasetMixtureConfig, GRPOConfig, ModelConfig
    from trl.scripts.grpo import GRPOScriptArguments

    theirs = set()
    for part in (GRPOConfig, ModelConfig, GRPOScriptArguments, DatasetMixtureConfig):
        theirs |= {field.name for field in dataclasses.fields(part) if field.init}
    assert theirs <= {*FLAGS, *SAME_HERE} and set(SAME_HERE) <= SETTINGS.keys() - FLAGS


def test_trls_defaults_spelled_out_are_the_preset(tmp_path):
    from trl import GRPOConfig

    defaults = {field.name: field.default for field in dataclasses.fields(GRPOConfig) if field.init}
    spelled_out = {name: value for name, value in defaults.items() if isinstance(value, bool | int | float | str)}
    ours, theirs = like().values(), load_config(None, {"like": "trl", **spelled_out}).values()
    assert {name for name in ours if ours[name] != theirs[name]} == {"local_eval_every", "checkpoint_state_freq"}


BATCH = "--per_device_train_batch_size 4 --gradient_accumulation_steps 2"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"num_unique_prompts_rollout": 1, "num_train_epochs": 3, "use_rho_correction": False}),
        ("--max_steps 100", {"num_training_steps": 100, "max_steps": None, "num_train_epochs": None}),
        ("--max_steps -1 --num_train_epochs 2", {"num_training_steps": None, "num_train_epochs": 2}),
        ("--max_steps 7 --num_iterations 3", {"num_training_steps": 3, "last_step_updates": 1}),
        ("--num_generations 2", {"num_unique_prompts_rollout": 4, "num_samples_per_prompt_rollout": 2}),
        (f"{BATCH} --num_processes 4", {"num_unique_prompts_rollout": 4, "num_learners_per_node": [4]}),
        (f"{BATCH} --num_learners_per_node 2", {"num_unique_prompts_rollout": 2, "per_device_train_batch_size": 1}),
        (f"{BATCH} --generation_batch_size 32", {"num_unique_prompts_rollout": 4, "num_mini_batches": 4}),
        ("--num_training_steps 5 --num_unique_prompts_rollout 3", {"num_training_steps": 5, "num_train_epochs": None}),
        ("--tools calculator --max_tool_calling_iterations 2", {"max_steps": 2, "skip_special_tokens": False}),
        ("--epsilon 0.1", {"clip_lower": 0.1, "clip_higher": 0.1}),
        ("--loss_type cispo", {"loss_fn": "cispo", "clip_higher": 4}),
        ("--use_peft", {"lora_target_modules": ["q_proj", "v_proj"], "learning_rate": 1e-6}),
        ("--use_vllm", {"vllm_num_engines": 1, "single_gpu_mode": True, "rho_mask_upper_bound": 3}),
        ("--use_vllm --vllm_mode server --vllm_server_port 9", {"vllm_server_urls": ["http://127.0.0.1:9"]}),
        ("--use_vllm --no-vllm-importance-sampling-correction --top_p 0.9", {"replay_sampling_mask": False}),
        ("--use_vllm --no-vllm-importance-sampling-correction", {"use_rho_correction": False}),
        ("--use_vllm --top_k 20", {"replay_sampling_mask": True}),
        ("--top_k 20 --score_centering 8", {"replay_sampling_mask": True, "use_rho_correction": None}),
        ("--multi_objective_aggregation normalize_then_sum", {"advantage_estimator": "gdpo"}),
        ("--off_policy_mask_threshold 0.5 --optim muon", {"off_policy_mask_threshold": 0.5, "optim": "muon"}),
        ("--vllm_num_engines 2", {"rho_sequence_product": True, "rho_clamp_upper_bound": 0}),
        ("--vllm_num_engines 2 --async_steps 1", {"rho_sequence_product": False, "use_rho_correction": None}),
        (
            "--dataset_name a/b --dataset_config c --eval_strategy steps --eval_steps 10 --num_iterations 2",
            {"dataset_mixer_eval_list": ["a/b:c"], "local_eval_every": 5, "eval_pass_at_k": 8},
        ),
        ("--dataset_name a/b --eval_steps 10", {"dataset_mixer_eval_list": [], "local_eval_every": 100}),
        ("--reward_funcs think_format_reward a.b.c", {"reward_fn": ["trl.rewards:think_format_reward", "a.b:c"]}),
        ("--push_to_hub --output_dir out/mine", {"hf_repo_id": "mine"}),
        ("--report_to wandb tensorboard", {"with_tracking": True, "with_tensorboard": True}),
        ("--max_steps 200 --save_steps 0.1 --warmup_steps 7", {"checkpoint_state_freq": 20, "warmup_steps": 7}),
    ],
)
def test_their_flags_are_translated_and_stored_in_our_names(flags, expected, tmp_path):
    config = like(flags)
    assert_has(config, expected)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"format_version": 2, **config.values()}))
    assert load_config(tmp_path / "config.yaml") == config


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--loss_type vespo", "loss_type vespo"),
        ("--min_p 0.1 --fp16", "(?s)fp16.*min_p"),
        ("--use_peft --lora_dropout 0.05", "lora_dropout"),
        ("--use_peft --use_dora", "use_dora"),
        ("--router_aux_loss_coef 0.01", "router_aux_loss_coef"),
        ("--train_dataset a.jsonl --eval_strategy steps", "no data to evaluate on"),
        ("--optim adafactor", "optim adafactor"),
        ("--lr_scheduler_type polynomial", "lr_scheduler_type polynomial"),
        (f"{BATCH} --loss_type bnpo", "micro-batch"),
        (f"{BATCH} --entropy_coef 0.1", "entropy_coef"),
        (f"{BATCH} --steps_per_generation 3", "multiple of gradient_accumulation_steps"),
        ("--num_generations 3", "8 samples.*num_generations 3"),
        ("--multi_objective_aggregation mean", "sum_then_normalize or normalize_then_sum"),
        ("--accelerate_config zero2", "num_processes"),
        ("--reward_funcs accuracy", "module.function"),
        ("--max_steps 3 --num_training_steps 4", "Give one"),
        ("--num_generations 2 --num_samples_per_prompt_rollout 4", "Give one"),
        ("--active_sampling_cap 3", "no effect"),
        ("--hub_token made-up", "^hub_token is not read. Set"),
    ],
)
def test_what_we_lack_is_refused_by_name(flags, named):
    with pytest.raises(InputError, match=named):
        like(flags)


def test_flags_without_effect_are_listed():
    flags = "--logging_steps 1 --lora_r 4 --use_dora --vllm_gpu_memory_utilization 0.5 --hub_model_id a/b --no_tf32"
    assert set(like(flags).left_out) == {word[2:].removeprefix("no_") for word in flags.split() if word[0] == "-"}
    assert like("--lr_scheduler_type constant --warmup_steps 5").left_out == ("warmup_steps",)
    assert not like("--max_steps 3 --epsilon 0.1 --bf16").left_out


def test_without_like_their_flags_are_refused_and_max_steps_is_ours():
    with pytest.raises(InputError, match="--like trl"):
        config_from(["--logging_steps", "1"])
    assert_has(like(file="quickstart_tools"), {"max_steps": 4, "num_training_steps": 10})
    assert_has(like("--max_steps 7", "quickstart_tools"), {"max_steps": 4, "num_training_steps": 7})


def test_their_yaml_file_and_flags_on_top_of_it(tmp_path):
    file = tmp_path / "grpo.yaml"
    file.write_text(
        "datasets:\n- {path: a/b, name: c}\n- {path: json, data_files: d.json, split: dev}\n"
        "max_steps: 50\nnum_generations: 4\neval_strategy: no\nscale_rewards: false\n"
        "gradient_checkpointing_kwargs: {use_reentrant: false}\n"
        "lr_scheduler_type: cosine_with_min_lr\nlr_scheduler_kwargs: {min_lr: 2e-7}\n"
    )
    expected = {"dataset_mixer_list": ["a/b:c", "d.json"], "dataset_mixer_list_splits": ["train", "dev"]}
    expected |= {"num_training_steps": 50, "advantage_normalization_type": "centered"}
    assert_has(like(f"--config {file}"), {**expected, "min_lr_rate": pytest.approx(0.2)})
    assert_has(like("--num_training_steps 2", file), {"num_training_steps": 2})
    assert_has(like("--gradient_accumulation_steps 3", file), {"num_unique_prompts_rollout": 6})


def test_a_runs_own_file_is_not_translated_again_but_flags_on_top_are(tmp_path):
    first = like(f"{BATCH} --steps_per_generation 4 --max_steps 8 --tools calculator --max_tool_calling_iterations 3")
    stored = {**first.values(), "lr_scheduler_type": "constant", "warmup_ratio": 0.5, "per_device_train_batch_size": 2}
    del stored["advantage_std_epsilon"]  # As if the run were older than this setting.
    file = tmp_path / "config.yaml"
    file.write_text(yaml.safe_dump({"format_version": 2, **stored}))

    assert_has(load_config(file), {**stored, "advantage_std_epsilon": 1e-8})
    assert_has(like("--max_steps 20", file), {"num_training_steps": 10, "max_steps": 3})
    assert_has(like("--max_steps -1", file), {"num_training_steps": None, "num_train_epochs": 3})
    assert_has(like("--num_generations 4", file), {"num_unique_prompts_rollout": 4, "num_mini_batches": 2})
    assert_has(like("--beta 0.1", file), {"use_bias_correction_kl": True})
    assert_has(like("--loss_type cispo", file), {"clip_higher": 4})
    assert_has(like("--warmup_steps 2", file), {"warmup_steps": 2, "warmup_ratio": 0})
    with pytest.raises(InputError, match="give both"):
        like("--per_device_train_batch_size 8", file)


def test_defaults_are_of_the_settings_that_neither_name_has_given():
    defaults = like("--max_completion_length 9 --epsilon 0.1 --beta 0.1 --gradient_accumulation_steps 2").defaults
    given = {"like", "response_length", "clip_lower", "clip_higher", "beta", "num_unique_prompts_rollout"}
    assert SETTINGS.keys() - defaults.keys() == given
    assert (defaults["num_train_epochs"], defaults["per_device_train_batch_size"]) == (3, 1)


def test_a_run_with_trls_reward_goes_on_from_its_file(cli, tiny_model, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": [{"role": "user", "content": "1?"}]}])
    flags = ["--model_name_or_path", tiny_model(), "--dataset_name", data, "--reward_funcs", "think_format_reward"]
    flags += ["--max_completion_length", 3, "--use_peft", "--reward_workers", 0]
    assert cli("train", "--like", "trl", *flags, "--max_steps", 1, "--output_dir", tmp_path / "run")[0] == 0
    status, _, errors = cli("train", tmp_path / "run" / "config.yaml", "--max_steps", 2)
    assert status == 0, errors
    assert [row["step"] for row in metrics_of(tmp_path / "run")] == [1, 2]


def test_an_adapters_own_shape_wins_over_the_presets(fit):
    adapter = fit(use_peft=True, lora_r=2, num_training_steps=1).output_dir / "adapter"
    again = fit(like="trl", use_peft=True, model_name_or_path=adapter, num_training_steps=1)
    assert yaml.safe_load((again.output_dir / "config.yaml").read_text())["lora_r"] == 2


@pytest.mark.parametrize("family", ["olmoe", "qwen3_moe"])
def test_trls_loss_on_the_router_is_refused_until_it_is_turned_off(cli, tiny_model, base_settings, tmp_path, family):
    flags = ["check", "--like", "trl", "--model_name_or_path", tiny_model(family), "--max_completion_length", 4]
    flags += ["--dataset_name", *base_settings["dataset_mixer_list"], "--output_dir", tmp_path]
    status, _, errors = cli(*flags)
    assert status == 2 and "router_aux_loss_coef" in errors
    assert cli(*flags, "--router_aux_loss_coef", 0)[0] == 0


@pytest.mark.parametrize("peer", ["trl", "verl"])
def test_rewards_read_what_the_peers_decoding_gives(fit, tmp_path, peer):
    def note(completions, completion_ids, **_):
        texts.extend(zip(completions, completion_ids, strict=True))
        return [0.0] * len(completions)

    folder, texts = tiny.save_model(tmp_path / "model"), []
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(list("abcdefghij"), special_tokens=True)
    tokenizer.save_pretrained(folder)
    fit(like=peer, model_name_or_path=folder, reward_fn=note, reward_workers=0, num_training_steps=1)
    assert any(set(tokenizer.decode(ids)) & set("cdfghij") for _, ids in texts)
    for text, ids in texts:
        content = text if isinstance(text, str) else text[0]["content"]
        assert content == tokenizer.decode(ids, skip_special_tokens=True)


def test_a_stop_between_two_updates_keeps_their_deal_and_their_rates(fit, tmp_path):
    flags = {"like": "trl", "num_mini_batches": 3, "max_steps": 5, "num_training_steps": None, "warmup_steps": 4}
    stop = Hook("pre_step", lambda _: os.kill(os.getpid(), signal.SIGTERM), at=2)
    with pytest.raises(Stopped):
        fit(**flags, output_dir=tmp_path / "stopped", callbacks={"stop": stop})
    assert "step1+1" in steps_in(tmp_path / "stopped" / "checkpoints")
    assert same_weights(fit(**flags, output_dir=tmp_path / "stopped").model_dir, fit(**flags).model_dir)
