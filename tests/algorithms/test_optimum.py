"""The whole loop reaches the optimum that is known in closed form."""

import math

import pytest
import torch

from tests import tiny
from tests.support import load_reference, traces_of

DIGITS = [tiny.VOCAB[digit] for digit in "0123456789"]


def chance_of_a_digit(folder, prompt):
    with torch.no_grad():
        return load_reference(folder)(torch.tensor([prompt])).logits[0, -1].softmax(-1)[DIGITS].sum().item()


@pytest.mark.slow
@pytest.mark.parametrize(("beta", "kl_estimator"), [(1.0, 3), (0.4, 1)])
def test_under_a_kl_penalty_the_policy_becomes_the_reference_times_exp_of_reward_over_beta(
    fit, tiny_model, tmp_path, beta, kl_estimator
):
    (tmp_path / "reward.py").write_text(
        f"def is_a_digit(completion_ids, **_):\n    return [float(ids[0] in {DIGITS}) for ids in completion_ids]\n"
    )
    result = fit(
        dataset_mixer_list=tiny.write_rows(tmp_path / "row.jsonl", [{"question": "say"}]),
        reward_fn=f"{tmp_path}/reward.py:is_a_digit",
        response_length=1,
        num_unique_prompts_rollout=1,
        num_samples_per_prompt_rollout=256,
        advantage_estimator="rloo",
        filter_zero_std_samples=False,
        beta=beta,
        kl_estimator=kl_estimator,
        num_training_steps=120,
        learning_rate=1e-3,
        adam_beta2=0.9,  # By default, the large gradients of the first steps would slow down all later ones.
        lr_scheduler_type="linear",
    )
    prompt = traces_of(result.output_dir, 1)[0]["prompt_tokens"]
    start = chance_of_a_digit(tiny_model(), prompt)
    optimum = start * math.exp(1 / beta) / (start * math.exp(1 / beta) + 1 - start)
    trained = chance_of_a_digit(result.model_dir, prompt)
    print(f"From {start:.3f} to {trained:.3f}, where the optimum is {optimum:.3f}.")
    assert optimum > start + 0.1 and trained == pytest.approx(optimum, abs=0.02)
