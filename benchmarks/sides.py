"""Times whole steps of one job, with open_rl or with TRL's GRPOTrainer.

The first step warms up and is left out. Of the others the median counts, since a short warm-up leaves the next step to
pay for growing the heap.
"""

import contextlib
import dataclasses
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from unittest import mock

from benchmarks import workloads
from benchmarks.workloads import MODEL, NEW_TOKENS, PROMPTS, SAMPLES

_EPISODE_TOKENS = 512  # More than the forced turns and their results need.


@dataclass
class Job:
    conversations: list
    """The prompts of all steps."""
    micro_batch: int
    """TRL's, in samples."""
    model: str = MODEL
    prompts_per_step: int = PROMPTS
    samples: int = SAMPLES
    answer_tokens: int = NEW_TOKENS
    """In an episode, of each turn."""
    warm_up_tokens: int = NEW_TOKENS
    """The length of the first step's answers."""
    never_stops: bool = False
    """Whether every answer has the full length."""
    tool_tokenizer: str | None = None
    """For episodes with `forced_turns`: the folder of its tokenizer."""
    bfloat16: bool = False
    """Over float32 weights, on both sides."""
    compiles: bool = False
    """Our training blocks."""
    images: list | None = None
    """A file's bytes for each prompt. The vision tower is frozen, on both sides."""
    processor_options: dict | None = None
    after_step: Callable = lambda: None
    """Its time is not counted."""

    @property
    def steps(self):
        return len(self.conversations) // self.prompts_per_step


def now():
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_open_rl(job):
    from olmo_core.train.callbacks import Callback

    from open_rl.model.tree import build_tree

    distinct, pauses = [], []

    class Keeper(Callback):
        def pre_load_batch(self):
            if not job.tool_tokenizer:
                length = job.answer_tokens if self.step else job.warm_up_tokens
                self.trainer.data_loader.set_sampling(response_length=length)

        def pre_step(self, batch):
            distinct.append(len(build_tree([datum.tokens for datum in batch.to_data()])))

        def post_step(self):
            started = now()
            job.after_step()
            pauses.append(now() - started)

    settings = workloads.workload_settings(job.conversations, job.steps, job.prompts_per_step, job.images)
    settings |= {"model_name_or_path": job.model, "response_length": job.answer_tokens, "compile_model": job.compiles}
    if job.images:
        settings["mm_processor_kwargs"] = job.processor_options
    if job.bfloat16:
        settings["model_dtype"] = "bfloat16"
    with contextlib.ExitStack() as stack:
        if job.never_stops:
            stack.enter_context(mock.patch("open_rl.engines.embedded.decoder.Decoder._has_stopped", return_value=False))
        if job.tool_tokenizer:
            settings |= stack.enter_context(_forcing_our_turns(job))
        # Like TRL, it scores in its own process, so that the peak memory holds everything.
        rows = workloads.train(**settings, reward_workers=0, callbacks={"keeper": Keeper()})[1:]
    for row, pause in zip(rows, pauses[1:], strict=True):
        row["time/total"] -= pause
    names = {"step": "time/total", "sampling": "time/trainer_waiting_for_data", "training": "time/training"}
    names["tokens"] = "batch/sampled_tokens"
    found = {label: median(row[name] for row in rows) for label, name in names.items()}
    found["fewest_tokens"] = min(row[names["tokens"]] for row in rows)
    found["tokens_by_step"] = [row[names["tokens"]] for row in rows]
    return {**found, "distinct": median(distinct[1:]), "steps": [row["time/total"] for row in rows]}


@contextlib.contextmanager
def _forcing_our_turns(job):
    """Yields the settings of the episodes."""
    from benchmarks import forced_turns
    from open_rl.engines.embedded.engine import EmbeddedEngine
    from open_rl.engines.interface import make_completion

    sample = EmbeddedEngine.sample

    async def sample_and_force(engine, prompt, sampling, **address):
        own = await sample(engine, prompt, sampling, **address)
        tokens = forced_turns.forced(prompt, own.tokens, engine.decoder.tokenizer)
        return make_completion(tokens, own.logprob_array.tolist(), "stop", sampling, engine.decoder.tokenizer)

    with mock.patch.object(EmbeddedEngine, "sample", sample_and_force):
        yield {
            "tokenizer_name_or_path": job.tool_tokenizer,
            "tools": [forced_turns.look],
            "per_turn_max_tokens": job.answer_tokens,
            "response_length": _EPISODE_TOKENS,
        }


def best_micro_batch(job, sizes):
    """Returns the seconds of TRL's training on one group, for each size. Sampling does not depend on the size."""

    def seconds(size, samples):
        one_group = {"conversations": job.conversations[-1:], "prompts_per_step": 1, "samples": samples}
        run = _run_trl(dataclasses.replace(job, **one_group, micro_batch=size), samples=False)
        return run.passes[0] - run.sampling[0]

    seconds(max(sizes), max(sizes))  # Warms up, so that no size pays for being the first.
    # Each size takes at least two passes, since in a real step nearly every pass adds to earlier gradients.
    return {size: seconds(size, 2 * max(sizes)) for size in sizes}


def measure_trl(job):
    run = _run_trl(job)
    steps = [end - start for start, end in zip(run.starts, run.ends[1:], strict=False)]
    sampling = run.sampling[1:]
    return {
        "step": median(steps),
        "sampling": median(sampling),
        "training": median(step - own for step, own in zip(steps, sampling, strict=True)),
        "tokens": median(run.tokens[1:]),
        "fewest_tokens": min(run.tokens[1:]),
        "steps": steps,
        "tokens_by_step": run.tokens[1:],
    }


@dataclass
class _TrlRun:
    """Each list has an entry for each step."""

    ends: list = dataclasses.field(default_factory=list)
    starts: list = dataclasses.field(default_factory=list)
    """Of the step after it."""
    sampling: list = dataclasses.field(default_factory=list)
    passes: list = dataclasses.field(default_factory=list)
    """The seconds from the step's start to its update."""
    tokens: list = dataclasses.field(default_factory=list)


def _run_trl(job, samples=True):
    """Without `samples`, each answer is a copy of the start of its prompt."""
    import datasets
    import torch
    from transformers import AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from benchmarks import forced_turns
    from open_rl.devices.device import reusing_memory

    run = _TrlRun()

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.started = now()

        def on_pre_optimizer_step(self, *_, **__):
            run.passes.append(now() - self.started)

        def on_step_end(self, *_, **__):
            run.ends.append(now())
            job.after_step()
            run.starts.append(now())

    class Timed(GRPOTrainer):
        def _generate_single_turn(self, prompts, *arguments, **options):
            length = job.answer_tokens if run.sampling or not samples else job.warm_up_tokens
            self.generation_config.max_new_tokens = length
            self.generation_config.min_new_tokens = length if job.never_stops else None
            if samples:
                answers, _, _ = super()._generate_single_turn(prompts, *arguments, **options)
            else:
                answers = [(prompt[4:12] * length)[:length] for prompt in prompts]
            if job.tool_tokenizer and length == job.answer_tokens:
                answers = [forced_turns.forced(*pair, self._tokenizer) for pair in zip(prompts, answers, strict=True)]
            return answers, None, None

        def _generate_and_score_completions(self, inputs):
            started = now()
            batch = super()._generate_and_score_completions(inputs)
            run.sampling.append(now() - started)
            run.tokens.append(int((batch["completion_mask"] * batch.get("tool_mask", 1)).sum()))
            return batch

    episodes = {}
    if job.tool_tokenizer:
        episodes = {"tools": [forced_turns.look], "processing_class": AutoTokenizer.from_pretrained(job.tool_tokenizer)}
    with tempfile.TemporaryDirectory() as folder, reusing_memory():  # TRL gets our allocator settings too.
        config = GRPOConfig(
            folder,
            max_steps=job.steps,
            per_device_train_batch_size=job.micro_batch,
            gradient_accumulation_steps=job.prompts_per_step * job.samples // job.micro_batch,
            num_generations=job.samples,
            max_completion_length=_EPISODE_TOKENS if episodes else job.answer_tokens,
            loss_type="dapo",
            scale_rewards="none",
            shuffle_dataset=False,
            model_init_kwargs={"dtype": "float32"},
            bf16=job.bfloat16,
            pad_to_multiple_of=None,  # On some GPUs its default would double short rows.
            gradient_checkpointing=False,
            optim="adamw_torch_fused",
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
        )
        data = datasets.Dataset.from_dict({"prompt": job.conversations})
        model = job.model
        if job.images:
            images = [[{"bytes": image, "path": None}] if image else [] for image in job.images[: len(data)]]
            data = data.add_column("images", images).cast_column("images", datasets.List(datasets.Image()))
            model, episodes = _with_frozen_tower(job)
            config.model_init_kwargs = None
        Timed(model, workloads.alternating, config, data, callbacks=[Clock()], **episodes).train()
    return run


def _with_frozen_tower(job):
    """Returns the model, and the trainer's further arguments."""
    from transformers import AutoImageProcessor, AutoModelForImageTextToText, AutoProcessor

    model = AutoModelForImageTextToText.from_pretrained(job.model, dtype="float32")
    model.model.vision_model.requires_grad_(False)
    model.model.connector.requires_grad_(False)
    processor = AutoProcessor.from_pretrained(job.model, padding_side="left")
    processor.image_processor = AutoImageProcessor.from_pretrained(job.model, **job.processor_options)
    return model, {"processing_class": processor}
