"""What a user's loss may ask for beyond the log-probs."""

import pytest
import torch

from open_rl import InputError, RunError
from tests import tiny
from tests.algorithms.literal import at_the_samples, gradient_of, whole_logprobs
from tests.support import Gradients, assert_same_gradient, load_reference, traces_of

LOSSES = """
import torch

def everything(logprobs, advantages, reference_logprobs, entropy, weight, kind, log_metric):
    log_metric("weight", weight)
    log_metric("three", 3)
    sign = torch.where(torch.from_numpy(kind == "odd"), -1, 1)
    return -weight * advantages * logprobs + sign * entropy + (logprobs - reference_logprobs) ** 2

def plain(logprobs, advantages, **others):
    assert "entropy" not in others and "ratio" in others
    return -advantages * logprobs

def confident(entropy):
    return entropy

def misspelt(logprobs, wieght):
    pass

def clashing(logprobs, log_metric):
    log_metric("total_avg", 1)
"""


@pytest.fixture
def train(fit, tmp_path):
    (tmp_path / "losses.py").write_text(LOSSES)
    lines = [f"{n}+1?,{n / 4},{'odd' if n % 2 else 'even'}" for n in range(10)]
    (tmp_path / "rows.csv").write_text("\n".join(["Question,Weight,Kind", *lines]))
    common = {"dataset_mixer_list": tmp_path / "rows.csv", "num_training_steps": 1, "num_unique_prompts_rollout": 6}
    return lambda name, **settings: fit(**common | settings, loss_fn=f"{tmp_path}/losses.py:{name}")


def test_it_gets_the_reference_the_entropy_and_columns_and_logs_metrics(train, tiny_model, tmp_path):
    folder, gradients = tiny.save_model(tmp_path / "reference", seed=1), Gradients()
    result = train("everything", ref_model_name_or_path=folder, pack_length=40, callbacks={"g": gradients})
    samples = traces_of(result.output_dir, 1)
    model, reference = load_reference(tiny_model()), load_reference(folder).requires_grad_(False)

    def losses(sample):
        whole = whole_logprobs(model, sample)
        logprobs, entropy = at_the_samples(whole, sample), -(whole.exp() * whole).sum(-1)
        distance = logprobs - at_the_samples(whole_logprobs(reference, sample), sample)
        return -sample["row"] / 4 * sample["advantage"] * logprobs + (-1) ** sample["row"] * entropy + distance**2

    assert_same_gradient(gradients[1], gradient_of(model, samples, losses))
    weights = torch.tensor([sample["row"] / 4 for sample in samples for _ in sample["completion_tokens"]])
    assert result.metrics["loss/weight"] == pytest.approx(weights.mean().item(), rel=1e-5)
    assert result.metrics["loss/three"] == pytest.approx(3)


def test_it_pays_only_for_what_it_names(train, tiny_model):
    assert "policy/entropy_avg" not in train("plain").metrics
    with pytest.raises(InputError, match="ref_model_name_or_path has no effect"):
        train("plain", ref_model_name_or_path=tiny_model())


def test_mistakes_are_named(train):
    with pytest.raises(InputError, match=r"takes wieght, .* Did you mean weight"):
        train("misspelt")
    with pytest.raises(InputError, match="Remove load_ref_policy"):
        train("everything", load_ref_policy=False)
    with pytest.raises(RunError, match="loss/total_avg is a metric of the trainer's"):
        train("clashing")


def test_it_may_use_the_entropy_alone(train, tiny_model):
    gradients, model = Gradients(), load_reference(tiny_model())
    samples = traces_of(train("confident", callbacks={"g": gradients}).output_dir, 1)

    def entropy(sample):
        whole = whole_logprobs(model, sample)
        return -(whole.exp() * whole).sum(-1)

    assert_same_gradient(gradients[1], gradient_of(model, samples, entropy))
