"""open-instruct's users bring their flags."""

import json
import sys

import pytest

from open_rl import InputError
from open_rl.cli.flags import config_from
from open_rl.config import SETTINGS, load_config
from open_rl.config.open_instruct import FLAGS
from open_rl.data.templates import find_template
from open_rl.rewards.judge_address import find_judge
from tests import tiny
from tests.support import as_flags, metrics_of, printed_rows, real_data, traces_of

THEIR_SETTINGS = """
exp_name run_name output_dir seed total_episodes model_name_or_path model_revision tokenizer_name_or_path
chat_template_name system_prompt_override_file add_bos trust_remote_code model_dtype dataset_mixer_list
dataset_mixer_list_splits dataset_mixer_eval_list dataset_mixer_eval_list_splits max_prompt_token_length
sft_messages_key ground_truths_key num_unique_prompts_rollout num_samples_per_prompt_rollout response_length temperature
vllm_top_p stop_strings async_steps inflight_updates filter_zero_std_samples active_sampling no_resampling_pass_rate
apply_verifiable_reward verification_reward remap_verifier non_stop_penalty non_stop_penalty_value
mask_truncated_completions apply_r1_style_format_reward r1_style_format_reward additive_format_reward llm_judge_model
llm_judge_timeout loss_fn clip_lower clip_higher loss_denominator advantage_normalization_type num_mini_batches
num_epochs record_entropy beta kl_estimator load_ref_policy ref_policy_update_freq alpha use_rho_correction
rho_clamp_lower_bound rho_clamp_upper_bound rho_mask_lower_bound rho_mask_upper_bound rho_mask_sequence_level
use_vllm_logprobs learning_rate lr_scheduler_type warmup_ratio weight_decay max_grad_norm pack_length
per_device_train_batch_size gradient_checkpointing activation_memory_budget compile_model num_learners_per_node
num_nodes fsdp_shard_degree fsdp_num_replicas vllm_num_engines vllm_tensor_parallel_size vllm_gpu_memory_utilization
vllm_enable_prefix_caching vllm_enforce_eager single_gpu_mode local_eval_every eval_on_step_0 eval_pass_at_k eval_top_p
eval_response_length checkpoint_state_freq checkpoint_state_dir keep_last_n_checkpoints save_freq resume_from_checkpoint
save_traces push_to_hub hf_repo_id with_tracking wandb_project wandb_entity send_slack_alerts
"""


def test_their_settings_have_the_same_names_here():
    assert set(THEIR_SETTINGS.split()) <= SETTINGS.keys()


def test_the_reference_flags_are_accepted_as_they_stand_and_are_our_recipe():
    theirs = config_from(real_data("../notes/qwen3_4b_dapo_math_flags.txt").read_text().split())
    ours = load_config("qwen3_4b_dapo_math")
    theirs.check_training()
    differing = {name for name, value in theirs.values().items() if value != ours.values()[name]}
    spelled_out = {"apply_verifiable_reward", "load_ref_policy", "run_name"}
    layout = {"num_learners_per_node", "vllm_num_engines", "fsdp_shard_degree", "fsdp_num_replicas"}
    assert differing == {"activation_memory_budget", *layout, *spelled_out}


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--deepspeed_stage", 3], "fsdp_shard_degree"),
        (["--deepspeed_stage", 3], "--like open-instruct"),
        (["--use_bnb_nested_quant"], "--like open-instruct"),
        (["--max_steps", 5], "num_training_steps"),
        (["--no_try_launch_beaker_eval_jobs_on_weka"], "hf_steps"),
    ],
)
def test_a_flag_without_meaning_here_says_what_to_use(cli, flags, advice):
    status, _, errors = cli("check", "quickstart", *flags)
    assert status == 2 and advice in errors


LIKE = ["--like", "open-instruct", "--model_name_or_path", "some/model", "--dataset_mixer_list", "some/data", "1.0"]


def like(flags=""):
    return config_from([*LIKE, *flags.split()])


def test_like_gives_their_defaults_and_your_settings_win():
    values = like().values()
    expected = {"verification_reward": 10, "vllm_num_engines": 1, "async_steps": 8, "beta": 0.05, "learning_rate": 2e-5}
    assert {name: values[name] for name in expected} == expected and not like().left_out
    own = like("--num_training_steps 3 --vllm_num_engines 0 --verification_reward 2").values()
    assert (own["total_episodes"], own["async_steps"], own["verification_reward"]) == (None, 0, 2)


def test_all_of_their_flags_are_known():
    assert FLAGS & SETTINGS.keys() == {"max_seq_length"}  # Their GRPO never reads it, and their SFT does.
    for name in FLAGS - SETTINGS.keys():
        with pytest.raises(InputError, match="--like open-instruct"):
            load_config(None, {name: 1})


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--deepspeed_stage 0 --num_learners_per_node 4", {"fsdp_shard_degree": 1}),
        ("--deepspeed_stage 2 --num_learners_per_node 4 --deepspeed_zpg 2", {"fsdp_shard_degree": None}),
        ("--deepspeed_stage 3 --num_learners_per_node 8 8 --deepspeed_zpg 8", {"fsdp_shard_degree": 8}),
        ("--hf_entity me --hf_repo_id model", {"hf_repo_id": "me/model", "push_to_hub": True}),
        ("--tokenizer_name a/b --chat_template olmo123", {"tokenizer_name_or_path": "a/b", "chat_template_name": None}),
        ("--code_api_url $CODE_API_URL/test_program", {"code_api_url": None}),
        ("--code_api_url $MINE/test_program", {"code_api_url": "http://127.0.0.1:9/test_program"}),
        ("--llm_judge_model hosted_vllm/a/b --llm_judge_url http://127.0.0.1:9", {"llm_judge_model": "a/b"}),
    ],
)
def test_their_flags_are_translated(flags, expected, monkeypatch):
    monkeypatch.delenv("CODE_API_URL", raising=False)
    monkeypatch.setenv("MINE", "http://127.0.0.1:9")
    config = like(flags)
    assert {name: config.values()[name] for name in expected} == expected
    assert load_config(None, config.values()) == config


def test_flags_without_effect_are_listed_once_and_nothing_is_fetched(cli):
    flags = "--oe_eval_tasks a b --verbose --no_dataset_skip_cache --beta 0 --load_ref_policy false --kl_estimator 3"
    status, printed, errors = cli("check", "--settings_only", *LIKE, *flags.split(), "--with_tracking", " ")
    assert status == 0 and "accepted" in printed
    assert (printed + errors).count("left out: oe_eval_tasks, verbose, dataset_skip_cache, kl_estimator.") == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--apply_evolving_rubric_reward true", "evolving rubrics"),
        ("--no_mask_tool_use", "Only sampled tokens"),
        ("--load_in_4bit", "quantised"),
        ("--dataset_transform_fn mine", "not supported"),
        ("--tools python serper_search", "hosted search"),
        ("--tools generic_sandbox", "Docker"),
        ("--tools nowhere.py:f", "no file nowhere.py"),
        ('--tools python --tool_configs {"timeuot":1}', "timeout"),
        ("--chat_template_name tulu", "install that, or start in its folder"),
        ("--sequence_parallel_size 2", "must divide"),
    ],
)
def test_what_would_change_the_learning_is_refused(cli, flags, message):
    status, _, errors = cli("check", "--settings_only", *LIKE, *flags.split())
    assert status == 2 and message in errors


@pytest.mark.parametrize("is_installed", [False, True])
def test_a_template_is_read_from_their_source_without_running_it(tmp_path, monkeypatch, is_installed):
    package = tmp_path / "open_instruct"
    package.mkdir()
    (package / "__init__.py").write_text("raise SystemExit")
    (package / "dataset_transformation.py").write_text(
        "raise SystemExit\nCHAT_TEMPLATES = {'made_up': ('{{ a }}' '\\n{{ b }}'), 'other': f(1)}"
    )
    monkeypatch.syspath_prepend(tmp_path) if is_installed else monkeypatch.chdir(tmp_path)
    assert find_template("made_up") == "{{ a }}\n{{ b }}" and "open_instruct" not in sys.modules
    with pytest.raises(InputError, match="Did you mean made_up"):
        find_template("made_upp")


def test_a_template_can_be_another_models(tiny_model):
    assert find_template(str(tiny_model())) == (tiny_model() / "chat_template.jinja").read_text()


def test_a_litellm_name_finds_its_server_in_the_environment_and_never_a_default(monkeypatch):
    monkeypatch.setenv("HOSTED_VLLM_API_BASE", "http://127.0.0.1:9/v1")
    monkeypatch.delenv("OPENAI_API_BASE", raising=False)
    assert find_judge("hosted_vllm/a/b", None, None) == ("a/b", "http://127.0.0.1:9/v1", "HOSTED_VLLM_API_KEY")
    assert find_judge("openai/a", "http://127.0.0.1:8", None).model == "openai/a"
    with pytest.raises(InputError, match="OPENAI_API_BASE"):
        find_judge("openai/a", None, None)


@pytest.mark.parametrize(
    ("flags", "completion", "theirs", "ours"),
    [
        ([], "New York", 0, 1),
        ([], "<answer>The New-York!</answer>", 0, 1),
        ([], "<answer>no</answer> <answer>a new york.</answer>", 10, 1),
        (["--apply_r1_style_format_reward"], "x</think> <answer>New York</answer> Bye.", 10, 0),
        (["--apply_r1_style_format_reward"], "x</think> So <answer>New York</answer>", 0, 0),
    ],
)
def test_their_string_matcher_and_format_check(cli, tmp_path, flags, completion, theirs, ours):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"completion": completion, "ground_truth": "New York"}])
    common = ["score", rows, "--verifier", "string_matcher", "--reward_workers", 0, *flags]
    assert printed_rows(cli(*common, "--like", "open-instruct"))[0]["reward"] == theirs
    assert printed_rows(cli(*common))[0]["reward"] == ours


def test_a_run_like_theirs_has_their_metrics_traces_and_retirement(cli, base_settings, tmp_path):
    rows = [
        {"messages": [{"role": "user", "content": f"{n}?"}], "ground_truth": "1", "dataset": "gsm8k"} for n in range(6)
    ]
    own = {"output_dir": tmp_path / "run", "dataset_mixer_list": [tiny.write_rows(tmp_path / "rows.jsonl", rows)]}
    flags = "--like open-instruct --vllm_num_engines 0 --apply_verifiable_reward true --no_resampling_pass_rate 0.03"
    flags += f" --max_steps 3 --run_name mine --rollouts_save_path {tmp_path}/all --num_training_steps 1"
    status, printed, errors = cli("train", *as_flags(base_settings | own), *flags.split())
    assert status == 0 and "left out: max_steps." in printed + errors
    (row,) = metrics_of(tmp_path / "run")
    samples = [json.loads(line) for line in (tmp_path / "all" / "mine" / "step1.jsonl").read_text().splitlines()]
    assert samples == traces_of(tmp_path / "run", 1)
    verified = [sample["rewards"]["gsm8k"] for sample in samples]
    means = [sum(sample["reward"] for sample in samples if sample["group"] == group) / 40 for group in range(3)]
    assert row["objective/verifiable_reward"] == pytest.approx(sum(verified) / 12)
    assert row["objective/verifiable_correct_rate"] == pytest.approx(verified.count(10) / 12)
    assert row["batch/no_resampled_prompts"] == sum(mean >= 0.03 for mean in means) > 0
    assert row["batch/percent_solved_mean"] == pytest.approx(sum(means) / 3)
    assert row["val/advantages_max"] == pytest.approx(max(sample["advantage"] for sample in samples))
    assert (row["epoch"], row["training_step"]) == (0.5, 1) and "objective/kl_avg" in row


def test_an_upload_goes_to_a_branch_that_is_named_for_the_run():
    def branch(flags):
        return like(f"--hf_repo_id me/model {flags}").export.hf_repo_revision

    assert (branch("--exp_name e"), branch("--exp_name e --run_name r")) == ("e", "r")
    assert branch("--hf_repo_revision main") == "main" and branch("--push_to_hub false") is None
    assert load_config(None, {"push_to_hub": True, "hf_repo_id": "me/model"}).export.hf_repo_revision is None


def test_their_weight_decay_spares_biases_and_norms():
    optimizer = load_config(None, {"like": "open-instruct", "weight_decay": 0.1}).optimizer
    assert (optimizer.weight_decay, optimizer.decay_bias_and_norm) == (0.1, False)
