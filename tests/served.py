"""Starts `open-rl serve`, and checks through the SDK what holds for any of its layouts and engines."""

import contextlib
import os
import re
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import tinker
import torch
from safetensors.torch import load_file

from tests.lora_reference import largest_gap, load_peft, peft_gradients
from tests.support import OPEN_RL, as_flags, assert_same_gradient, load_reference, plain_logprobs, wait_until

KEY = os.environ["TINKER_API_KEY"]
PROMPT = [5, 9, 13, 17, 21, 25]
# Three share a prefix, and one of those is a prefix of another.
SEQUENCES = [[*PROMPT, 30, 31, 32], [*PROMPT, 30, 31, 32, 33, 34], [*PROMPT, 40], [7, 8, 9, 10]]


@dataclass
class Served:
    url: str
    model: str
    folder: Path
    process: subprocess.Popen

    def client(self, **options):
        return tinker.ServiceClient(**{"base_url": self.url, "api_key": KEY, **options})

    def folder_of(self, path):
        return self.folder / "models" / path.removeprefix("tinker://").replace(":", "-")

    @property
    def log(self):
        return (self.folder / "serve.log").read_text()


@contextlib.contextmanager
def serving(model, folder, env=None, **settings):
    log = folder / "serve.log"
    log.unlink(missing_ok=True)
    flags = as_flags({"model_name_or_path": model, "output_dir": folder, "port": 0, **settings})
    output = folder.with_suffix(".out")
    with output.open("w") as file:
        process = subprocess.Popen([*OPEN_RL, "serve", *flags], stdout=file, stderr=file, env=os.environ | (env or {}))
    try:
        wait_until(lambda: process.poll() is not None or (log.exists() and "Serving" in log.read_text()), seconds=600)
        assert process.poll() is None, output.read_text()
        yield Served(re.search(r"Serving .* at (\S+)", log.read_text())[1], str(model), folder, process)
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM, output.read_text()
    finally:
        process.kill()


def datum(tokens, **inputs):
    """Its targets are the next tokens, unless they are given."""
    inputs = {"target_tokens": tokens[1:], **inputs}
    arrays = {
        name: np.asarray(values, int if name == "target_tokens" else np.float32) for name, values in inputs.items()
    }
    return tinker.Datum(tinker.ModelInput.from_ints(tokens[:-1]), arrays)


def lessons(sequences=SEQUENCES):
    return [datum(tokens, weights=[1.0] * (len(tokens) - 1)) for tokens in sequences]


def train(client, data, steps=1, rate=0.02):
    for _ in range(steps):
        client.forward_backward(data, "cross_entropy")
        client.optim_step(tinker.AdamParams(learning_rate=rate)).result()
    return client


def logprobs_of(client, sequences=SEQUENCES):
    outputs = client.forward(lessons(sequences), "cross_entropy").result().loss_fn_outputs
    return np.concatenate([output["logprobs"].to_numpy() for output in outputs])


def trained_state(served):
    """Returns a checkpoint in which both A and B are far from zero."""
    with served.client() as service:
        client = service.create_lora_training_client(served.model, rank=4, seed=0).result()
        return train(client, lessons([[3, 4, 5, 6, 7]]), steps=2, rate=0.01).save_state("start").result().path


def gradient_of(served, client):
    """With beta1 at 0, Adam's first moment is the gradient. The step leaves the weights all but unchanged."""
    client.optim_step(tinker.AdamParams(learning_rate=1e-30, beta1=0))
    state = load_file(
        served.folder_of(client.save_state("gradient", overwrite=True).result().path) / "optimizer.safetensors"
    )
    return {name.removesuffix(".exp_avg"): value for name, value in state.items() if name.endswith(".exp_avg")}


def _clipped(ratio, advantages, low, high):
    return -torch.minimum(ratio * advantages, ratio.clamp(low, high) * advantages)


def _sequence_ratio(p, q, mask):
    return (((p - q) * mask).sum() / mask.sum()).exp().detach() * (p - p.detach()).exp()


BOUNDS = {"clip_low_threshold": 0.9, "clip_high_threshold": 1.1}
LOSSES = [
    ("cross_entropy", None, lambda p, q, a, m: -a * p),
    ("importance_sampling", None, lambda p, q, a, m: -(p - q).exp() * a),
    ("ppo", None, lambda p, q, a, m: _clipped((p - q).exp(), a, 0.8, 1.2)),
    ("ppo", BOUNDS, lambda p, q, a, m: _clipped((p - q).exp(), a, 0.9, 1.1)),
    ("cispo", BOUNDS, lambda p, q, a, m: -(p - q).exp().clamp(0.9, 1.1).detach() * p * a),
    ("dro", {"beta": 0.3}, lambda p, q, a, m: -p * a + 0.15 * (p - q) ** 2),
    ("gspo", BOUNDS, lambda p, q, a, m: _clipped(_sequence_ratio(p, q, m), a, 0.9, 1.1)),
    ("stable_reinforce", {"kl_coeff": 0.2}, lambda p, q, a, m: -p * a + 0.2 * (q - p) * m),
]


def assert_loss_matches_its_formula(served, service, state, name, config, formula):
    client = service.create_training_client_from_state(state).result()
    model = load_peft(served.model, served.folder_of(state))
    generator = torch.Generator().manual_seed(0)
    data, expected, total = [], [], 0
    for tokens in SEQUENCES:
        p = plain_logprobs(model, tokens[:1], tokens[1:])
        noise, a = torch.randn(2, len(p), generator=generator)
        q, mask = p.detach() + 0.3 * noise, (torch.arange(len(p)) > 0).float()
        inputs = {"weights": a} if name == "cross_entropy" else {"logprobs": q, "advantages": a}
        data.append(datum(tokens, **inputs, **({"sequence_ratio_mask": mask} if name == "gspo" else {})))
        if name == "stable_reinforce":
            spans = [
                tinker.types.PromptProvenanceSpan(sequence_id="s", length=1),
                tinker.types.SampledProvenanceSpan(sequence_id="s", length=len(p) - 1),
            ]
            data[-1] = data[-1].with_provenance(spans, spans)
        expected.append(p.detach())
        total = total + formula(p, q, a, mask).sum()
    total.backward()

    alone = client.forward(data, name, config).result()
    parts = [client.forward_backward(part, name, config).result() for part in (data[:3], data[3:])]
    for outputs in (alone.loss_fn_outputs, parts[0].loss_fn_outputs + parts[1].loss_fn_outputs):
        torch.testing.assert_close([output["logprobs"].to_torch() for output in outputs], expected, atol=1e-4, rtol=0)
    assert alone.metrics["loss:sum"] == pytest.approx(total.item(), abs=1e-4)
    assert sum(part.metrics["loss:sum"] for part in parts) == pytest.approx(total.item(), abs=1e-4)
    # The losses are sums, so the tolerance is 1e-5 for each token.
    tokens = sum(map(len, expected))
    found = {name: value / tokens for name, value in gradient_of(served, client).items()}
    assert_same_gradient(found, {name: value / tokens for name, value in peft_gradients(model).items()})


def sample(sampler, count=4, prompt=PROMPT, **options):
    parameters = tinker.SamplingParams(**{"max_tokens": 8, "seed": 1, **options})
    return sampler.sample(tinker.ModelInput.from_ints(prompt), count, parameters).result().sequences


def assert_samplers_are_frozen_and_right(served, service, state, tolerance=1e-4):
    client = service.create_training_client_from_state(state).result()
    before = client.save_weights_and_get_sampling_client().result()
    path = train(client, lessons()).save_weights_for_sampler("after").result().path
    train(client, lessons())
    samplers = {
        before: load_peft(served.model, served.folder_of(state)),
        service.create_sampling_client(path).result(): load_peft(served.model, served.folder_of(path)),
        service.create_sampling_client(base_model=served.model).result(): load_reference(served.model),
    }
    for sampler, model in samplers.items():
        sequences = sample(sampler, stop=[])
        samples = [{"prompt_tokens": PROMPT, "completion_tokens": s.tokens, "logprobs": s.logprobs} for s in sequences]
        gaps = [largest_gap(each, samples) for each in samplers.values()]
        assert largest_gap(model, samples) < tolerance and sorted(gaps)[1] > 0.01, gaps
        assert len({tuple(s.tokens) for s in sequences}) > 1 and {len(s.tokens) for s in sequences} == {8}
        first, *rest = sampler.compute_logprobs(tinker.ModelInput.from_ints(PROMPT)).result()
        assert first is None and rest == pytest.approx(plain_logprobs(model, PROMPT[:1], PROMPT[1:]).tolist(), abs=1e-4)
