"""Whole runs of SFT and DPO with open_rl and with TRL, on the same model, tokens, dtype and threads.

python -m benchmarks.supervised

Every step has the same rows, so that the sides' own shuffling changes nothing. A row's time is that in a step after the
first, and for DPO also that in any reference pass before training.
"""

import argparse
import itertools
import json
import random
import tempfile
from statistics import median
from unittest import mock

from benchmarks import sides, workloads

_MODULE = "benchmarks.supervised"
# Without flash attention, TRL's packing may let sequences attend to each other. It is timed all the same.
_TRL_WAYS = {
    "sft": [{"micro_batch": 1}, {"micro_batch": 2}, {"micro_batch": 4}, {"micro_batch": 1, "packing": True}],
    "dpo": [{"micro_batch": 1}, {"micro_batch": 2}, {"micro_batch": 1, "precompute_ref_log_probs": True}],
}


def make_rows(options, objective):
    """Returns plain text, so that both sides have the same tokens. A prompt is about as long as each answer."""
    rng = random.Random(workloads.SEED)
    problems = iter(workloads.made_up_prompts(3 * options.most_problems * options.batch, shots=0))

    def text(count):
        return "".join(f" {next(problems)}" for _ in range(count))

    rows = []
    for _ in range(options.batch):
        count = rng.randint(1, options.most_problems)
        answers = ["completion"] if objective == "sft" else ["chosen", "rejected"]
        rows.append({name: text(count) for name in ["prompt", *answers]})
    return rows


def measure_open_rl(options, objective, rows):
    import datasets

    from open_rl.run import demonstration_parts

    reference_seconds = []

    def timed(*arguments):
        started = sides.now()
        batches = with_reference(*arguments)
        reference_seconds.append(sides.now() - started)
        return batches

    with_reference = demonstration_parts.with_reference
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict("os.environ", OPEN_RL_CACHE=cache),
        mock.patch.object(demonstration_parts, "with_reference", timed),
    ):
        steps = workloads.train(
            objective=objective,
            model_name_or_path=options.model,
            model_dtype="float32",
            compile_model=False,
            dataset_mixer_list=datasets.Dataset.from_list(rows),
            apply_chat_template="messages",
            train_batch_size=options.batch,
            num_train_epochs=1 + options.steps,
        )
    return _seconds_a_row([step["time/total"] for step in steps], sum(reference_seconds), rows)


def measure_trl(options, objective, rows, micro_batch, **way):
    import datasets
    import torch
    import trl
    from transformers import TrainerCallback

    from open_rl.devices.device import reusing_memory

    ends = []

    class Clock(TrainerCallback):
        def on_train_begin(self, *_, **__):
            ends.append(sides.now())

        def on_step_end(self, *_, **__):
            ends.append(sides.now())

    config, trainer = (trl.SFTConfig, trl.SFTTrainer) if objective == "sft" else (trl.DPOConfig, trl.DPOTrainer)
    reference_seconds = []

    def timed(self, *arguments, **keywords):
        started = sides.now()
        data = precompute(self, *arguments, **keywords)
        reference_seconds.append(sides.now() - started)
        return data

    precompute = trl.DPOTrainer._precompute_ref_logps
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(trl.DPOTrainer, "_precompute_ref_logps", timed),
        reusing_memory(),  # TRL gets our allocator settings too.
    ):
        settings = config(
            folder,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=options.batch // micro_batch,
            num_train_epochs=1 + options.steps,
            model_init_kwargs={"dtype": torch.float32},
            bf16=False,
            gradient_checkpointing=False,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **way,
        )
        data = datasets.Dataset.from_list(rows)
        trainer(model=options.model, args=settings, train_dataset=data, callbacks=[Clock()]).train()
    steps = [end - start for start, end in itertools.pairwise(ends)]
    return _seconds_a_row(steps, sum(reference_seconds), rows)


def _seconds_a_row(steps, reference_seconds, rows):
    training = median(steps[1:])
    return {"seconds": (training + reference_seconds) / len(rows), "peak": workloads.peak_gib()}


def compare(options, objective):
    def measured(side):
        sizes = [f"--{name}={getattr(options, name)}" for name in ("model", "steps", "batch", "most_problems")]
        found = workloads.in_new_process(_MODULE, "--objectives", objective, "--only", json.dumps(side), *sizes)
        print(f"{'TRL ' + json.dumps(side) if side else 'open_rl':58}{found['seconds']:10.3f}{found['peak']:10.2f}")
        return found

    print(f"\n{objective + ':':58}{'s/row':>10}{'peak GiB':>10}", flush=True)
    # Ours runs before and after TRL, so that a shared machine's drift shows.
    first = measured({})
    best = min(map(measured, _TRL_WAYS[objective]), key=lambda found: found["seconds"])
    last = measured({})
    speeds = sorted(best["seconds"] / own["seconds"] for own in (first, last))
    print(
        f"open_rl is {speeds[0]:.2f} to {speeds[1]:.2f} times as fast as TRL at its best, "
        f"with {max(first['peak'], last['peak']) / best['peak']:.2f} times its memory."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objectives", nargs="+", default=list(_TRL_WAYS), choices=_TRL_WAYS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=1, help="Timed ones, after one that warms up.")
    parser.add_argument("--batch", type=int, default=8, help="Rows in a step.")
    parser.add_argument("--most_problems", type=int, default=3, help="Word problems in a prompt, and in an answer.")
    parser.add_argument("--only", type=json.loads, help="Measure TRL in this way, or with {} open_rl, and print JSON.")
    options = parser.parse_args()
    for objective in options.objectives:
        if options.only is None:
            compare(options, objective)
        else:
            measure = measure_trl if options.only else measure_open_rl
            print(json.dumps(measure(options, objective, make_rows(options, objective), **options.only)))


if __name__ == "__main__":
    main()
