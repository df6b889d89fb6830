"""Every setting, at extreme values: each is accepted or refused by name, with no traceback.

All values are tried on the settings alone. In the slow suite, one accepted value of each setting, for a number its
largest, also goes through a real step. OPEN_RL_EXTREMES=all sends them all.
"""

import os
import random
import re
import typing

import pytest
import yaml

from open_rl import InputError, RunError
from open_rl.config import SETTINGS, load_config
from open_rl.settings import without_none
from tests.servers import json_server
from tests.stand_in_vllm import StandInVLLM
from tests.support import Hook, weights_of

NUMBERS = [-1e300, -1, 0, 1e-300, 1e-45, 0.5, 1, 2**31, 1e15, 2**63, 1e39, 1e300, 10**400, float("inf"), float("nan")]
OTHERS = [
    "",
    " ",
    "\0",
    "\ud800",
    "x" * 5000,
    "../..",
    "s3://a/b",
    "~no-such-user/x",
    "{0}%s",
    None,
    True,
    [],
    [[]],
    {},
    b"x",
]
JUDGE = {"llm_judge_model": "m", "reward_fn": []}
VERDICT = {"choices": [{"message": {"content": '{"score": 5}'}}]}
# By the start of their names, what settings need in order to have an effect.
NEEDS = {
    ("critic_", "value_clip", "gamma", "gae_", "whiten_"): {"advantage_estimator": "gae"},
    ("sapo_",): {"loss_fn": "sapo"},
    ("dppo_",): {"loss_fn": "dppo"},
    ("muon_",): {"optim": "muon"},
    ("distillation_", "teacher_weight", "teacher_prompt", "teacher_model"): {"teacher_context_key": "answer"},
    ("teacher_update",): {"teacher_context_key": "answer", "teacher_model_kind": "ema"},
    ("kl_", "ref_policy_", "alpha"): {"beta": 0.1, "ref_policy_update_freq": 1},
    ("active_sampling_",): {"active_sampling": True},
    ("llm_judge_",): {**JUDGE, "llm_judge_retries": 0},
    ("verification_",): {"verifier": "gsm8k"},
    ("r1_", "additive_"): {"apply_r1_style_format_reward": True, "additive_format_reward": True},
    ("non_stop_",): {"non_stop_penalty": True},
    ("overlong_",): {"overlong_buffer_length": 2},
    ("use_bias_",): {"beta": 0.1},
    ("advantage_std_",): {"advantage_normalization_type": "standard"},
    ("shuffle_", "last_step_", "delta"): {"num_mini_batches": 2},
    ("min_lr_",): {"lr_scheduler_type": "cosine"},
    ("decay_",): {"weight_decay": 0.1},
    ("total_episodes", "num_train_epochs"): {"num_training_steps": None},
    ("wandb_",): {"with_tracking": True},
    ("hf_repo_id",): {"push_to_hub": True},
}
# Real runs with these would start processes, compile, retry for ever, or need a service.
SETTINGS_ONLY = (
    *("num_learners_per_node", "vllm_num_engines", "activation_memory_budget", "compile_model", "llm_judge_retries"),
    *("push_to_hub", "hf_repo_id", "send_slack_alerts", "with_tracking", "wandb_project", "wandb_entity"),
    "remote_checkpoint_dir",
)
# How a run may end on a number that is valid, but too large or too small to train with.
FAILURES_OF_SIZE = r"The model has diverged|The gradient was not finite|A sample of .* got the reward|Scoring failed"


@pytest.fixture(scope="module")
def settings_for(base_settings, eval_data):
    def build(name, value):
        needs = [extra for starts, extra in NEEDS.items() if name.startswith(starts)]
        if "eval" in name:
            needs.append({"dataset_mixer_eval_list": eval_data})
        if name.startswith(("vllm_", "async_", "inflight_", "max_logprob_")) and name != "vllm_top_p":
            needs.append({"vllm_server_urls": url})
        if name.startswith("llm_judge_"):
            needs.append({"llm_judge_url": judge_url})
        small = {"num_training_steps": 1, "response_length": 3, "reward_workers": int("reward_" in name)}
        return {**base_settings, **small, **{key: each for extra in needs for key, each in extra.items()}, name: value}

    with (
        StandInVLLM(base_settings["model_name_or_path"]).serving() as url,
        json_server(lambda request: (200, VERDICT)) as judge_url,
    ):
        yield build


def is_number(name):
    kind = without_none(SETTINGS[name].type)
    return {kind, *typing.get_args(kind)} & {int, float} or name == "loss_denominator"


def accepted_values(name, settings_for):
    accepted = []
    for value in NUMBERS + OTHERS:
        try:
            yaml.safe_dump(load_config(None, settings_for(name, value)).values())
            accepted.append(value)
        except InputError as error:
            is_about_another = "has no effect" in str(error) or "Nothing gives a reward" in str(error)
            assert name in str(error) or is_about_another, f"{name}={value!r:.40}: {error}"
    return accepted


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.slow
def test_extreme_values_are_accepted_or_refused_by_name(name, settings_for):
    accepted = accepted_values(name, settings_for)
    assert not is_number(name) or not any(value != value or value == float("inf") for value in accepted)


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in SETTINGS if name not in SETTINGS_ONLY])
def test_an_accepted_value_takes_a_sound_step_or_is_named_as_the_cause(name, settings_for, fit, tmp_path, monkeypatch):
    (tmp_path / "a" / "b").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "a" / "b")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    values = accepted_values(name, settings_for)
    if os.environ.get("OPEN_RL_EXTREMES") != "all":
        largest = [value for value in values if type(value) in (int, float)][-1:] if is_number(name) else []
        values = largest or random.Random(name).sample(values, min(1, len(values)))
    for value in values:
        settings = settings_for(name, value)
        one_step = {"enough": Hook("post_step", lambda trainer: trainer.cancel_run("enough")), "report": None}
        try:
            result = fit(**{"callbacks": one_step, **settings})
        except InputError as error:
            assert name in str(error) or str(value).lower()[:20] in str(error).lower(), f"{name}={value!r:.40}: {error}"
        except RunError as error:
            assert re.match(FAILURES_OF_SIZE, str(error)), f"{name}={value!r:.40}: {error}"
        else:
            given = load_config(None, settings).values()[name]
            assert given in (None, [], {}) or load_config(result.output_dir / "config.yaml").values()[name] == given
            assert result.metrics["step"] >= 1
            assert all(weight.isfinite().all() for weight in weights_of(result.model_dir).values())
