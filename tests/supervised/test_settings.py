"""Which settings SFT and DPO take, their defaults, and the peers' flags."""

import dataclasses
import shlex

import pytest
import yaml
from olmo_core.train.callbacks import Callback

from open_rl import InputError
from open_rl.cli.flags import config_from
from open_rl.config import SETTINGS, load_config
from open_rl.config.presets import peer_of
from tests.supervised.support import ROWS


def config_of(flags):
    return config_from(shlex.split(f"--model_name_or_path m {flags}"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--objective sft --num_unique_prompts_rollout 4", "with objective sft. A step has train_batch_size"),
        ("--objective sft --num_epochs 2", "are num_train_epochs"),
        ("--objective dpo --beta 0.1", "beta has no effect with objective dpo. Use dpo_beta"),
        ("--objective sft --ref_model_name_or_path x", "with objective sft"),
        ("--objective sft --advantage_estimator gae", "with objective sft"),
        ("--objective sft --save_traces", "with objective sft"),
        ("--objective sft --dpo_beta 1", "with objective sft"),
        ("--objective dpo --min_reward 1", "with objective dpo"),
        ("--objective sft --vllm_num_engines 1", "nothing is sampled"),
        ("--objective sft --temperature 0.5", "nothing is sampled"),
        ("--objective sft --reward_fn a.py:b", "nothing is sampled"),
        ("--objective sft --max_prompt_token_length 9", "Use max_seq_length"),
        ("--objective sft --train_batch_size 4 --train_batch_tokens 99", "beside train_batch_tokens"),
        ("--objective sft --like verl", "only for objective rl"),
        ("--objective sft --max_length 9", "--like trl --objective sft"),
        ("--train_batch_size 4", "with objective rl. A step of RL has num_unique_prompts_rollout"),
        ("--dpo_loss_type dpo_norm", "with objective rl"),
        ("--like trl --objective dpo --loss_type ipo --label_smoothing 0.1", "(?s)label_smoothing.*loss_type"),
        ("--like trl --objective sft --packing --packing_strategy wrapped", "packing_strategy wrapped is not"),
        ("--like open-instruct --objective dpo --loss_type simpo", "Use dpo or dpo_norm"),
        ("--like open-instruct --objective sft --use_lora --lora_dropout 0.1", "lora_dropout 0.1 is not"),
    ],
)
def test_a_setting_that_means_nothing_for_the_objective_is_refused(flags, message):
    with pytest.raises(InputError, match=message):
        config_of(flags)


def test_what_only_the_data_shows_to_be_without_effect_is_refused(train):
    with pytest.raises(InputError, match=r"eval_pass_at_k has no effect .* no eval row that has a verifier"):
        train("sft", holdout_share=0.3, eval_pass_at_k=2)
    with pytest.raises(InputError, match="tool_parser_type has no effect while no row has tools"):
        train("sft", tool_parser_type="vllm_hermes")

    class Rescoring(Callback):
        def post_score(self, groups): ...

    with pytest.raises(InputError, match="has post_score, which never runs"):
        train("sft", callbacks={"mine": Rescoring()})


def test_defaults_suit_the_objective_and_give_way():
    rates = [
        config_of(flags).optimizer.learning_rate for flags in ("", "--objective sft", "--objective dpo --use_peft")
    ]
    assert rates == [1e-6, 2e-5, 5e-6]
    optimizer = config_of("--objective sft --warmup_steps 5").optimizer
    assert (optimizer.lr_scheduler_type, optimizer.warmup_steps, optimizer.warmup_ratio) == ("linear", 5, 0)


def test_a_batch_can_be_given_in_tokens(train):
    rows = [{"input_ids": [9] * (10 + number % 2 * 10)} for number in range(8)]
    assert train("sft", rows, train_batch_tokens=60, num_training_steps=1).metrics["batch/rows"] == 4


PEERS_COMMANDS = {
    "--like trl --objective sft --dataset_name d --per_device_train_batch_size 2 --gradient_accumulation_steps 8 "
    "--num_processes 2 --max_steps 7 --max_length None --assistant_only_loss --logging_steps 3": {
        "train_batch_size": 32,
        "num_training_steps": 7,
        "num_train_epochs": None,
        "max_seq_length": None,
        "assistant_only_loss": True,
        "learning_rate": 2e-5,
        "num_learners_per_node": [2],
        "per_device_train_batch_size": 1,
    },
    "--like trl --objective sft --dataset_name d --packing --per_device_train_batch_size 2 --eval_strategy steps": {
        "train_batch_tokens": 2048,
        "assistant_only_loss": False,
        "dataset_mixer_eval_list_splits": ["test"],
        "num_train_epochs": 3,
    },
    "--like trl --objective dpo --dataset_name d --beta 2 --loss_type sigmoid_norm --use_peft --lora_dropout 0.05": {
        "dpo_beta": 2,
        "beta": 0,
        "dpo_loss_type": "dpo_norm",
        "train_batch_size": 8,
        "lora_r": 16,
    },
    "--like open-instruct --objective sft --dataset_mixer_list d 512 --max_seq_length 4096 --use_slow_tokenizer "
    "--per_device_train_batch_size 1 --gradient_accumulation_steps 2 --num_learners_per_node 8 "
    "--sequence_parallel_size 2 --use_lora --lora_rank 8 --checkpointing_steps 50 --clip_grad_norm 1": {
        "train_batch_size": 8,
        "max_seq_length": 4096,
        "truncate_long_rows": True,
        "num_train_epochs": 2,
        "warmup_ratio": 0.03,
        "use_peft": True,
        "lora_r": 8,
        "checkpoint_state_freq": 50,
        "max_grad_norm": 1,
    },
    "--like open-instruct --objective dpo --mixer_list d 1.0 --num_epochs 2 --gradient_accumulation_steps 16": {
        "dataset_mixer_list": ["d", "1.0"],
        "train_batch_size": 128,
        "num_train_epochs": 2,
        "num_epochs": 1,
        "dpo_loss_type": "dpo_norm",
        "dpo_beta": 5,
        "max_grad_norm": None,
    },
}


@pytest.mark.parametrize("flags", PEERS_COMMANDS, ids=range(len(PEERS_COMMANDS)))
def test_the_peers_flags_become_our_settings_and_a_stored_config_keeps_them(flags, tmp_path):
    values = config_of(flags).values()
    assert {name: values[name] for name in PEERS_COMMANDS[flags]} == PEERS_COMMANDS[flags]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"format_version": 2, **values}))
    assert load_config(tmp_path / "config.yaml").values() == values


@pytest.mark.parametrize("objective", ROWS)
def test_every_flag_of_trls_trainer_is_known(objective):
    import trl

    kinds = (trl.SFTConfig if objective == "sft" else trl.DPOConfig, trl.ModelConfig, trl.ScriptArguments)
    theirs = {field.name for kind in kinds for field in dataclasses.fields(kind) if field.init}
    assert theirs - peer_of("trl", objective).flags - SETTINGS.keys() == set()


def test_launch_takes_a_run_that_has_no_reward(cli):
    command = ["open-rl", "train", "--objective", "dpo", "--model_name_or_path", "a/b", "--dataset_mixer_list", "c/d"]
    options = ["--dry_run", "--cluster", "c", "--workspace", "w/w", "--budget", "b/b", "--image", "i/i", "--gpus", 2]
    options += ["--weka", "bucket:/weka"]
    status, output, errors = cli(
        "launch", *options, "--", *command, "--num_learners_per_node", 2, "--output_dir", "/weka/run"
    )
    assert status == 0 and "dpo" in output, errors
