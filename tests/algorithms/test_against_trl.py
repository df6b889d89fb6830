"""Our gradient against that of TRL's `GRPOTrainer`, from the same model, tokens and rewards.

A step has two epochs here. Ours is the second update's gradient, and TRL gets the weights that this update saw, with
the starting model as the old policy and the reference. So the ratio is far from 1, and clipping fires.
"""

import datasets
import pytest

from open_rl.model.weights import hf_name
from tests import tiny
from tests.support import Gradients, Hook, assert_same_gradient, load_reference, traces_of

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
}


def trl_gradient(folder, weights, samples, output_dir, **options):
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
        lambda completions, **_: [sample["reward"] for sample in samples],
        config,
        datasets.Dataset.from_list([{"prompt": "x"}] * 3),
        processing_class=tiny.make_tokenizer(pad_token="<unk>"),
        rollout_func=rollout,
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions([{"prompt": "x"}] * len(samples))
    trainer.model.load_state_dict(weights)
    trainer.compute_loss(trainer.model, inputs).backward()
    return {name: value.grad for name, value in trainer.model.named_parameters()}


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize("beta", [0, 0.5])
@pytest.mark.parametrize("name", PAIRS)
def test_gradient_matches_trl(fit, tiny_model, tmp_path, name, beta):
    def note_weights(trainer):
        weights.update(
            {
                hf_name(key, "olmo2"): value.detach().clone()
                for key, value in trainer.train_module.policy.parameters.items()
            }
        )

    ours, theirs = PAIRS[name]
    folder, gradients, weights = tiny_model("olmo2"), Gradients(), {}
    settings = {"model_name_or_path": folder, "temperature": 0.7, "stop_strings": list("123"), "pack_length": 60}
    settings |= {"num_training_steps": 1, "num_epochs": 2, "learning_rate": 2e-3, "filter_zero_std_samples": False}
    result = fit(
        **settings,
        **ours,
        beta=beta,
        callbacks={"gradients": gradients, "weights": Hook("pre_optim_step", note_weights)},
    )
    assert name == "sapo" or 0 < result.metrics["policy/clipfrac_avg"] < 0.5
    expected = trl_gradient(folder, weights, traces_of(result.output_dir, 1), tmp_path / "trl", beta=beta, **theirs)
    assert_same_gradient(gradients[1], expected)
