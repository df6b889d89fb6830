"""Whole steps of open_rl and of TRL's GRPOTrainer in turn, on a model of Qwen3-0.6B's shape with random weights.

python -m benchmarks.gpu

It needs no network, vLLM, pretrained model or data. Without a GPU, --toy runs the same code at a tiny size.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks import sides, workloads

QWEN3_06B = {
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
    "max_position_embeddings": 40_960,
}
TOY = {**QWEN3_06B, "vocab_size": 2048, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
WORDS = 1000  # That the prompts are made of, each one token.


@dataclass
class Workload:
    prompts: int
    prompt_tokens: int
    answer_tokens: int
    micro_batch: int
    """TRL's, in samples."""
    timed_steps: int


WORKLOADS = {"short": Workload(8, 256, 128, 16, 2), "long": Workload(2, 256, 2048, 4, 1)}
TOY_WORKLOADS = {"short": Workload(2, 16, 4, 8, 2), "long": Workload(1, 16, 32, 4, 1)}


def save_model(folder, shape):
    """Returns its parameter count. Its stop token is as unlikely as any, so nearly every answer has the full length."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    from open_rl.devices.device import default_device

    torch.manual_seed(0)
    with default_device():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **shape, eos_token_id=0))
    model.to(torch.bfloat16).save_pretrained(folder)
    words = {f"w{number}": number for number in range(shape["vocab_size"])}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for turn in messages %}{{ turn.content }}{% endfor %}"
    special = {"eos_token": "w0", "pad_token": "w0", "chat_template": template}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    return model.num_parameters()


def measure(side, workload, options):
    import torch

    rng = random.Random(0)
    conversations = []
    for _ in range((1 + workload.timed_steps) * workload.prompts):
        text = " ".join(f"w{rng.randrange(2, WORDS)}" for _ in range(workload.prompt_tokens))
        conversations.append([{"role": "user", "content": text}])
    job = sides.Job(
        conversations,
        options.micro_batch or workload.micro_batch,
        model=options.model,
        prompts_per_step=workload.prompts,
        answer_tokens=workload.answer_tokens,
        warm_up_tokens=min(workload.answer_tokens, 128),
        bfloat16=torch.cuda.is_available(),
        compiles=torch.cuda.is_available(),
    )
    found = sides.measure_open_rl(job) if side == "open_rl" else sides.measure_trl(job)
    return {**found, "peak": workloads.peak_gib()}


def best_rate(device):
    """Returns the FLOP/s that MFU is a share of, and where that figure comes from."""
    import torch

    from open_rl.callbacks.timing import peak_flops

    if peak := peak_flops():
        return peak, "the data sheet's"
    size, dtype = (512, torch.float32) if device.type == "cpu" else (8192, torch.bfloat16)
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    seconds = []
    for _ in range(10):
        started = sides.now()
        torch.mm(matrix, matrix)
        seconds.append(sides.now() - started)
    return 2 * size**3 / min(seconds), "measured on one large product"


def compare(name, workload, flags, deadline, flop_per_token, rate):
    print(f"\n{name}: {workload.prompts} prompts of {workload.prompt_tokens} tokens", end=" ")
    print(f"x {workloads.SAMPLES} answers of {workload.answer_tokens}")
    columns = ("ms/token", "s/step", "sampling", "training", "other", "MFU %", "peak GiB")
    print(" " * 8 + "".join(f"{column:>10}" for column in columns))
    token_seconds, found = {}, {}
    for side in ("open_rl", "TRL"):
        arguments = [*flags, "--only", side, "--workloads", name]
        try:
            found[side] = workloads.in_new_process("benchmarks.gpu", *arguments, seconds=deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            sys.exit(f"{side} did not finish in time. Raise --seconds, or choose one of --workloads.")
        own = found[side]
        token_seconds[side] = own["step"] / own["tokens"]
        # Both sides are credited with the tokens that must be computed: a shared prompt counts once.
        needed_tokens = found["open_rl"]["distinct"] * own["tokens"] / found["open_rl"]["tokens"]
        mfu = 100 * flop_per_token * needed_tokens / own["training"] / rate
        phases = own["sampling"], own["training"], own["step"] - own["sampling"] - own["training"]
        figures = 1000 * token_seconds[side], own["step"], *phases, mfu, own["peak"]
        print(f"{side:8}" + "".join(f"{figure:10.2f}" for figure in figures), flush=True)
    print(f"open_rl is {token_seconds['TRL'] / token_seconds['open_rl']:.2f} times as fast.")


def show_larger_models(toy):
    from benchmarks import gpu_models

    print("\nSome layers of larger models: 64 samples after 16 prompts of 300 tokens, and rows of 4,396 tokens")
    for number, name in enumerate(gpu_models.SHAPES):
        found = gpu_models.measure(name, toy)
        if number == 0:
            print(" " * 14 + "".join(f"{column:>15}" for column in found))
        print(f"{name:14}" + "".join(f"{figure:15.5g}" for figure in found.values()), flush=True)


def main(options):
    deadline = time.monotonic() + options.seconds
    sizes = TOY_WORKLOADS if options.toy else WORKLOADS
    chosen = {name: sizes[name] for name in options.workloads if name != "larger"}
    if options.only:
        (workload,) = chosen.values()
        print(json.dumps(measure(options.only, workload, options)))
        return

    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    import torch

    from open_rl.devices.device import default_device
    from open_rl.devices.gpus import refuse_unusable_gpus

    refuse_unusable_gpus()
    if not (options.toy or torch.cuda.is_available()):
        sys.exit("There is no GPU here. --toy runs the benchmark at a tiny size on the CPU.")
    rate, origin = best_rate(default_device())
    where = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    print(f"torch {torch.__version__} on {where}. MFU is of training, against {rate / 1e12:.3g} TFLOP/s ({origin}).")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["OPEN_RL_CACHE"] = folder
        model = Path(folder, "model")
        parameters = save_model(model, TOY if options.toy else QWEN3_06B)
        torch.cuda.empty_cache()
        flags = ["--model", model, "--micro_batch", options.micro_batch, *(["--toy"] if options.toy else [])]
        for name, workload in chosen.items():
            compare(name, workload, flags, deadline, 6 * parameters, rate)
    if "larger" in options.workloads:
        show_larger_models(options.toy)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--toy", action="store_true", help="A tiny model and short answers, to try the benchmark itself."
    )
    parser.add_argument("--workloads", nargs="+", default=[*WORKLOADS, "larger"], choices=[*WORKLOADS, "larger"])
    parser.add_argument("--micro_batch", type=int, default=0, help="TRL's. Lower it if TRL runs out of memory.")
    parser.add_argument("--seconds", type=float, default=540, help="When to give up. Rows that are done are printed.")
    parser.add_argument("--only", choices=("open_rl", "TRL"), help=argparse.SUPPRESS)
    parser.add_argument("--model", help=argparse.SUPPRESS)
    main(parser.parse_args())
