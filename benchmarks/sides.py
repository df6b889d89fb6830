"""Times whole steps of one job, with open_rl or with TRL's GRPOTrainer. The first step warms up and is left out."""

import tempfile
import time
from dataclasses import dataclass
from statistics import fmean

from benchmarks import workloads
from benchmarks.workloads import MODEL, NEW_TOKENS, PROMPTS, SAMPLES


@dataclass
class Job:
    conversations: list
    """The prompts of all steps."""
    micro_batch: int
    """TRL's, in samples."""
    model: str = MODEL
    prompts_per_step: int = PROMPTS
    answer_tokens: int = NEW_TOKENS
    warm_up_tokens: int = NEW_TOKENS
    """The length of the first step's answers."""
    as_on_a_gpu: bool = False
    """bfloat16 over float32 weights on both sides, and our blocks compiled."""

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

    batches = []

    class Keeper(Callback):
        def pre_load_batch(self):
            length = job.answer_tokens if self.step else job.warm_up_tokens
            self.trainer.data_loader.set_sampling(response_length=length)

        def pre_step(self, batch):
            batches.append([episode.prompt + episode.completion[:-1] for episode in batch["episodes"]])

    settings = workloads.workload_settings(job.conversations, job.steps, job.prompts_per_step)
    settings |= {"model_name_or_path": job.model, "response_length": job.answer_tokens}
    if job.as_on_a_gpu:
        settings |= {"model_dtype": "bfloat16", "compile_model": True}
    # Like TRL, it scores in its own process, so that the peak memory holds everything.
    rows = workloads.train(**settings, reward_workers=0, callbacks={"keeper": Keeper()})[1:]
    names = {"step": "time/total", "sampling": "time/trainer_waiting_for_data", "training": "time/training"}
    names["tokens"] = "batch/sampled_tokens"
    found = {label: fmean(row[name] for row in rows) for label, name in names.items()}
    return {**found, "distinct": fmean(len(build_tree(batch)) for batch in batches[1:])}


def measure_trl(job):
    import datasets
    import torch
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from open_rl.devices.device import reusing_memory

    ends, sampling, tokens = [], [], []

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(now())

    class Timed(GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            self.generation_config.max_new_tokens = job.answer_tokens if sampling else job.warm_up_tokens
            started, batch = now(), super()._generate_and_score_completions(inputs)
            sampling.append(now() - started)
            tokens.append(int(batch["completion_mask"].sum()))
            return batch

    with tempfile.TemporaryDirectory() as folder, reusing_memory():  # TRL gets our allocator settings too.
        config = GRPOConfig(
            folder,
            max_steps=job.steps,
            per_device_train_batch_size=job.micro_batch,
            gradient_accumulation_steps=job.prompts_per_step * SAMPLES // job.micro_batch,
            num_generations=SAMPLES,
            max_completion_length=job.answer_tokens,
            loss_type="dapo",
            scale_rewards="none",
            shuffle_dataset=False,
            model_init_kwargs={"dtype": "float32"},
            bf16=job.as_on_a_gpu,
            pad_to_multiple_of=None,  # On some GPUs its default would double short rows.
            gradient_checkpointing=False,
            optim="adamw_torch_fused",
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
        )
        data = datasets.Dataset.from_dict({"prompt": job.conversations})
        Timed(job.model, workloads.alternating, config, data, callbacks=[Clock()]).train()
    step = (ends[-1] - ends[0]) / (job.steps - 1)
    return {
        "step": step,
        "sampling": fmean(sampling[1:]),
        "training": step - fmean(sampling[1:]),
        "tokens": fmean(tokens[1:]),
    }
