"""Whether the quickstart learns as well when its samples come from a coarser copy of the model.

python -m benchmarks.sampler_dtype [float32] [bfloat16] [fp8] [--seed 1] [--steps 10]

`fp8` simulates in the embedded engine what vLLM rounds: the blocks' matrices by output channel, their inputs by token,
and the cache without a scale. The arithmetic stays in float32. The eval samples in the same way as training.
"""

import argparse
import contextlib
import json
import tempfile
from statistics import fmean
from unittest import mock

import torch

import open_rl
from open_rl.engines.embedded.kv_cache import KVCache
from open_rl.model import fused

FP8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FP8).max


def rounded(values):
    return values.clamp(-LARGEST, LARGEST).to(FP8).to(values.dtype)


def rounded_by_row(values):
    scale = values.abs().amax(-1, keepdim=True).clamp(min=1e-12) / LARGEST
    return rounded(values / scale) * scale


@contextlib.contextmanager
def simulating_fp8():
    write, linear = KVCache.write, fused.FrozenLinear

    class RoundedLinear(linear):
        def __init__(self, layers, dtype):
            with mock.patch.object(fused, "prepack", lambda weight, pack=fused.prepack: pack(rounded_by_row(weight))):
                super().__init__(layers, dtype)

        def __call__(self, x):
            return super().__call__(rounded_by_row(x))

    def write_rounded(cache, layer, places, k, v):
        write(cache, layer, places, rounded(k), rounded(v))

    with mock.patch.object(fused, "FrozenLinear", RoundedLinear), mock.patch.object(KVCache, "write", write_rounded):
        yield


def measure(kind, seed, steps):
    settings = {"seed": seed, "num_training_steps": steps, "local_eval_every": steps, "eval_on_step_0": False}
    settings |= {"sampler_dtype": "bfloat16" if kind == "bfloat16" else "float32", "model_dtype": "float32"}
    with tempfile.TemporaryDirectory() as folder, simulating_fp8() if kind == "fp8" else contextlib.nullcontext():
        no_files = {"checkpointer": None, "hf_export": None}
        result = open_rl.fit("quickstart", **settings, output_dir=folder, callbacks=no_files)
        rows = [json.loads(line) for line in (result.output_dir / "metrics.jsonl").read_text().splitlines()]
    gaps = [row["sampler/logprob_diff_mean"] for row in rows if "sampler/logprob_diff_mean" in row]
    print(
        f"{kind}, seed {seed}: {result.metrics['eval/scores']:.1%} held out after {steps} steps; "
        f"a step's mean gap in log-probs is {fmean(gaps):.2g} on average, and at most {max(gaps):.2g}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=["float32", "bfloat16", "fp8"])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    for kind in options.kinds:
        measure(kind, options.seed, options.steps)
