"""A few layers of larger models, with random weights: the rates of sampling and training, and the memory estimate.

`python -m benchmarks.gpu` prints these after its comparison with TRL.
"""

import contextlib
import gc
from statistics import median

import numpy as np
import torch
from transformers import AutoConfig

from benchmarks.sides import now
from open_rl.devices.device import default_device
from open_rl.engines.embedded.decoder import Decoder, DecodeRequest
from open_rl.learner.learner import Learner
from open_rl.learner.memory import Footprint
from open_rl.learner.micro_batch import Losses
from open_rl.learner.optimizer import AdamParams
from open_rl.learner.parallelism import Parallelism
from open_rl.learner.settings import LearnerSettings
from open_rl.model.architecture import build_transformer
from open_rl.model.compiler import forget_compiled
from open_rl.types import Datum, Sampling

_QWEN3 = {"vocab_size": 151_936, "head_dim": 128, "num_attention_heads": 32, "max_position_embeddings": 40_960}
SHAPES = {
    "Qwen3-4B": {
        **_QWEN3,
        "model_type": "qwen3",
        "num_hidden_layers": 12,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
    "Qwen3-30B-A3B": {
        **_QWEN3,
        "model_type": "qwen3_moe",
        "num_hidden_layers": 3,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 4,
    },
    "Qwen3.5-4B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "num_hidden_layers": 4,
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "tie_word_embeddings": True,
    },
}
TOY = {
    **{"vocab_size": 256, "hidden_size": 32, "intermediate_size": 32, "head_dim": 32},
    **{"moe_intermediate_size": 16, "num_experts": 8, "linear_num_key_heads": 1, "linear_num_value_heads": 1},
}
PROMPTS, SAMPLES = 16, 4


class Case:
    """One learner under the device's defaults, with the embedded engine."""

    def __init__(self, name, toy=False, layers=None):
        self.device = default_device()
        shape = SHAPES[name] | (TOY if toy else {})
        shape["num_hidden_layers"] = layers or min(shape["num_hidden_layers"], 4 if toy else 1000)
        self.config = AutoConfig.for_model(**shape)
        self.prompt_tokens, self.answer_tokens = (8, 16) if toy else (300, 2048)
        self.dtype = torch.float32 if toy else torch.bfloat16
        self.settings = LearnerSettings(compile_model=not toy)
        self.rng = np.random.default_rng(0)

        self.model = build_transformer(self.config, self.dtype)
        Parallelism(self.settings).apply(self.model)
        self.model.to_empty(device=self.device)
        self.model.settle_on(self.device)
        for parameter in self.model.parameters():
            torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.02)

    def tokens(self, count):
        return self.rng.integers(self.config.vocab_size, size=count)

    def sampling(self, cuda_graphs):
        """Returns the seconds until the first token of a round, and those for each further one."""
        times = []
        # The decoder asks this before the prefill, and after each token.
        note_time = lambda: times.append(now())  # noqa: E731
        cache_tokens = 10_000 if self.device.type == "cpu" else None
        decoder = Decoder(self.model, _NoText(), cache_tokens, note_time, cuda_graphs)
        for length in (6, 24):  # The first round compiles and checks.
            prompts = [self.tokens(self.prompt_tokens) for _ in range(PROMPTS)]
            times[:] = []
            started = now()
            decoder.submit([DecodeRequest(each, seed) for each in prompts for seed in range(SAMPLES)], Sampling(length))
        return times[1] - started, median(np.diff(times[1:]))

    def training(self, around_a_step=contextlib.nullcontext):
        """Returns the tokens a second over four rows and an update, and the estimate of the peak in bytes."""
        row_tokens = self.prompt_tokens + 2 * self.answer_tokens
        learner = Learner(self.model, row_tokens)
        prompts = [self.tokens(self.prompt_tokens) for _ in range(4)]
        data = [Datum.of(each, self.tokens(self.answer_tokens)) for each in prompts for _ in range(2)]
        data = [datum.with_inputs(weights=1e-4) for datum in data]

        def step(data):
            started = now()
            output = learner.forward_backward(data, lambda batch: Losses(-batch.logprobs()))
            learner.optim_step(AdamParams(1e-6))
            return output.packed_tokens / (now() - started)

        step(data[:4])  # Compiles.
        with around_a_step():
            rate = step(data)
        footprint = Footprint(self.config, self.settings, self.dtype, self.device.type, has_gpu_layers=True)
        return rate, sum(footprint.training(row_tokens).values())


class _NoText:
    def decode(self, tokens, **_):
        return ""


def measure(name, toy):
    gc.collect()  # The model before this one would count towards its peak.
    forget_compiled()
    case = Case(name, toy)
    first_token, token = case.sampling(cuda_graphs=True)
    _, plain_token = case.sampling(cuda_graphs=False)
    if not toy:
        torch.cuda.reset_peak_memory_stats()
    rate, estimate = case.training()
    return {
        "layers": case.config.num_hidden_layers,
        "first token ms": 1000 * first_token,
        "ms/token": 1000 * token,
        "without graphs": 1000 * plain_token,
        "tokens/s": rate,
        "TFLOP/s": rate * case.model.training_flop() / 1e12,
        "peak GiB": torch.cuda.max_memory_allocated() / 2**30,
        "estimated": estimate / 2**30,
    }
