"""Our gradient against that of TRL's `GRPOTrainer`, from the same model, tokens and rewards.

A step has two epochs here. Ours is the second update's gradient, and TRL gets the weights that this update saw, with
the starting model as the old policy and the reference. So the ratio is far from 1, and clipping fires.
"""

from collections import defaultdict
from unittest import mock

import datasets
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from tests import tiny
from tests.algorithms.literal import kept_by, second_update, whole_logprobs
from tests.support import assert_same_gradient, load_reference

pytestmark = pytest.mark.filterwarnings("ignore:.*experimental")

CLIP = {"clip_lower": 0.1, "clip_higher": 0.15}
EPSILON = {"epsilon": 0.1, "epsilon_high": 0.15}
GATES = {"sapo_temperature_pos": 2.0, "sapo_temperature_neg": 5.0}
PAIRS = {
    "dapo": (CLIP, {"loss_type": "dapo", **EPSILON}),
    "grpo": ({**CLIP, "loss_denominator": "sequence"}, {"loss_type": "grpo", **EPSILON}),
    "dr_grpo": ({**CLIP, "loss_denominator": "constant"}, {"loss_type": "dr_grpo", **EPSILON}),
    # Our cap is 1 + clip_higher, as in open-instruct. TRL's is epsilon_high itself.
    "cispo": ({"loss_fn": "cispo", "clip_higher": 0.15}, {"loss_type": "cispo", "epsilon_high": 1.15}),
    "gspo": (
        {"loss_fn": "gspo", "loss_denominator": "sequence", **CLIP},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", **EPSILON},
    ),
    "sapo": ({"loss_fn": "sapo", "loss_denominator": "sequence", **GATES}, {"loss_type": "sapo", **GATES}),
    "entropy bonus": ({**CLIP, "entropy_coef": 0.3}, {"loss_type": "dapo", "entropy_coef": 0.3, **EPSILON}),
    "off-policy mask": ({**CLIP, "off_policy_mask_threshold": 0.5}, {"off_policy_mask_threshold": 0.5, **EPSILON}),
}


def trl_trainer(folder, samples, output_dir, rewards=None, **options):
    from trl import GRPOConfig, GRPOTrainer

    def rollout(prompts, trainer):
        fields = {"prompt_ids": "prompt_tokens", "completion_ids": "completion_tokens", "logprobs": "logprobs"}
        return {name: [sample[field] for sample in samples] for name, field in fields.items()}

    batch = {"per_device_train_batch_size": len(samples), "num_generations": 4, "max_completion_length": 12}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    # TRL's division by the group's deviation uses the sample's, plus 1e-4, so the advantages compared are centred.
    config = GRPOConfig(
        output_dir,
        temperature=0.7,
        scale_rewards="none",
        use_bias_correction_kl=False,
        num_iterations=2,
        **batch,
        **plain,
        **options,
    )
    trainer = GRPOTrainer(
        load_reference(folder),
        rewards or (lambda completions, **_: [sample["reward"] for sample in samples]),
        config,
        datasets.Dataset.from_list([{"prompt": "x"}] * 3),
        processing_class=tiny.make_tokenizer(pad_token="<unk>"),
        rollout_func=rollout,
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    return trainer


def trl_gradient(trainer, run, **replaced_inputs):
    inputs = trainer._generate_and_score_completions([{"prompt": "x"}] * len(run.samples))
    trainer.model.load_state_dict(run.weights)
    trainer.compute_loss(trainer.model, inputs | replaced_inputs).backward()
    return {name: value.grad for name, value in trainer.model.named_parameters()}


@pytest.mark.parametrize("beta", [0, 0.5])
@pytest.mark.parametrize("name", PAIRS)
def test_gradient_matches_trl(fit, tiny_model, tmp_path, name, beta):
    ours, theirs = PAIRS[name]
    run = second_update(fit, tiny_model("olmo2"), **ours, beta=beta)
    assert name == "sapo" or 0 < run.metrics["policy/clipfrac_avg"] < 0.5
    trainer = trl_trainer(tiny_model("olmo2"), run.samples, tmp_path / "trl", beta=beta, **theirs)
    assert_same_gradient(run.gradient, trl_gradient(trainer, run))


def test_gdpo_matches_trl(fit, tiny_model, tmp_path):
    def wide(completion_ids, **_):
        return [sum(ids) % 17 for ids in completion_ids]

    def narrow(completion_ids, **_):
        return [None if ids[0] % 5 == 0 else ids[0] % 3 / 100 for ids in completion_ids]

    weights = {"reward_weights": [0.5, -2.0]}
    ours = {"advantage_estimator": "gdpo", "advantage_std_correction": 1, "advantage_std_epsilon": 1e-4}
    run = second_update(fit, tiny_model("olmo2"), reward_fn=[wide, narrow], **weights, **ours, **CLIP)
    theirs = {"multi_objective_aggregation": "normalize_then_sum", **weights, **EPSILON}
    trainer = trl_trainer(tiny_model("olmo2"), run.samples, tmp_path / "trl", [wide, narrow], **theirs)
    assert_same_gradient(run.gradient, trl_gradient(trainer, run))


def test_the_replayed_mask_matches_trl(fit, tiny_model, tmp_path):
    """TRL gets its masks from vLLM alone, so here it is handed those of transformers' rule."""
    run = second_update(fit, tiny_model("olmo2"), vllm_top_p=0.7, beta=0.5, **CLIP)
    masks = [kept_by(whole_logprobs(run.start, sample), 0.7) for sample in run.samples]
    ids = pad_sequence([torch.where(kept, torch.arange(64), -1) for kept in masks], batch_first=True)
    logprobs = pad_sequence([torch.tensor(sample["logprobs"]) for sample in run.samples], batch_first=True)
    trainer = trl_trainer(tiny_model("olmo2"), run.samples, tmp_path / "trl", beta=0.5, **EPSILON)
    inputs = {"sampling_mask": ids, "old_per_token_logps": logprobs, "ref_per_token_logps": logprobs}
    assert_same_gradient(run.gradient, trl_gradient(trainer, run, **inputs))


def test_score_centering_matches_the_loss_of_trls_asynchronous_trainer(fit, tiny_model, tmp_path, monkeypatch):
    """That trainer needs a vLLM server, so only its `compute_loss` is run, on one sample at a time."""
    from trl.trainer.async_grpo_trainer import AsyncGRPOTrainer

    monkeypatch.setattr("trl.trainer.async_grpo_trainer.unpad_tree", lambda inputs: {})
    mask = {"rho_clamp_upper_bound": 0, "rho_mask_lower_bound": 0.5, "rho_mask_upper_bound": 5}
    run = second_update(fit, tiny_model("olmo2"), score_centering=8, learning_rate=5e-3, **mask)
    assert run.metrics["val/rho_drop_frac"] > 0
    donor = trl_trainer(tiny_model("olmo2"), run.samples, tmp_path / "trl")
    donor.model.load_state_dict(run.weights)
    trainer = mock.MagicMock(accelerator=donor.accelerator, aux_loss_enabled=False, epsilon_low=0.2, epsilon_high=0.2)
    trainer.args = mock.Mock(vllm_importance_sampling_clip_min=0.5, vllm_importance_sampling_clip_max=5)
    tokens = torch.tensor(sum(len(sample["logprobs"]) for sample in run.samples))
    for sample in run.samples:
        ids = torch.tensor(sample["prompt_tokens"] + sample["completion_tokens"])
        before, count = len(sample["prompt_tokens"]) - 1, len(sample["logprobs"])
        top = torch.nn.functional.pad(whole_logprobs(run.start, sample), (0, 0, before, 0)).topk(8)
        inputs = {
            "input_ids": ids[:-1],
            "shift_labels": ids[1:],
            "attention_mask": torch.ones(before + count),
            "position_ids": torch.arange(before + count),
            "sampling_mask_counts": torch.zeros(before + count),
            "sampler_ids": top.indices,
            "sampler_log_probs": top.values,
            "token_index": before + torch.arange(count),
            "old_log_probs": torch.tensor(sample["logprobs"]),
            "advantages": torch.full([count], sample["advantage"]),
            "segment_id": torch.zeros(count, dtype=torch.long),
        }
        inputs = defaultdict(lambda: torch.ones(1), {name: value[None] for name, value in inputs.items()})
        AsyncGRPOTrainer.compute_loss(trainer, donor.model, inputs, num_items_in_batch=tokens).backward()
    assert_same_gradient(run.gradient, {name: value.grad for name, value in donor.model.named_parameters()})
