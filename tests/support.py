"""Ways to look into a run, and the slow computations with transformers that its results are compared with."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from olmo_core.distributed.utils import get_full_tensor
from olmo_core.train.callbacks import Callback
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from open_rl import Stopped
from open_rl.engines.embedded import decoder
from open_rl.engines.embedded.layouts import DecodeLayout
from open_rl.model.rows import Row
from open_rl.model.settings import ModelSettings
from open_rl.model.source import open_model
from open_rl.model.weights import hf_name, load_model, named_parameters
from open_rl.types import Datum

ROOT = Path(__file__).parent.parent
REWARDS = ROOT / "tests" / "toy_rewards.py"
OPEN_RL = [sys.executable, "-m", "open_rl"]


def lean(fit):
    """Returns `fit` without the reward process and the report, which take half of a tiny run's time."""

    def run(*config, callbacks=(), **settings):
        return fit(*config, **{"reward_workers": 0, **settings}, callbacks={"report": None, **dict(callbacks)})

    return run


def real_data(name):
    path = Path(os.environ.get("OPEN_RL_DATA", ROOT.parent / "shared" / "data"), name)
    if not path.exists():
        pytest.skip(f"needs the public data file {name} in $OPEN_RL_DATA")
    return path


def rows_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def printed_rows(result):
    """Of a command that the `cli` fixture ran."""
    status, output, errors = result
    assert status == 0, errors
    return [json.loads(line) for line in output.splitlines()]


def metrics_of(folder):
    return rows_of(Path(folder) / "metrics.jsonl")


def without_times(rows):
    timed = ("time/", "learner_")
    return [{name: value for name, value in row.items() if not name.startswith(timed)} for row in rows]


def traces_of(folder, step):
    return rows_of(Path(folder) / "traces" / f"step{step}.jsonl")


def weights_of(folder):
    return load_file(Path(folder) / "model.safetensors")


def same_weights(first, second):
    first, second = weights_of(first), weights_of(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def steps_in(folder):
    return sorted(path.name for path in Path(folder).glob("step*"))


def as_flags(settings):
    flags = []
    for name, value in settings.items():
        flags += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return flags


def start(settings, *arguments, env=None, **options):
    command = [*OPEN_RL, "train", *as_flags(settings), *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env={**os.environ, **(env or {})}, **{**pipes, **options})


def run_ranks(count, module, *arguments, seconds=900):
    """Runs a module under torchrun, on loopback."""
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}", *meeting, "-m", module]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    options["env"] = {**os.environ, "PYTHONFAULTHANDLER": "1"}
    with subprocess.Popen([*command, *arguments], cwd=ROOT, **options) as torchrun:
        try:
            output = torchrun.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            # With the fault handler on, this has each rank print where it is stuck.
            for rank in psutil.Process(torchrun.pid).children():
                rank.send_signal(signal.SIGABRT)
            raise TimeoutError(torchrun.communicate()[0][-12000:]) from None
    assert torchrun.returncode == 0, output[-12000:]


def wait_until(condition, process=None, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def are_gone(processes):
    try:
        return not any(process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in processes)
    except psutil.NoSuchProcess:
        return False


@dataclass
class Hook(Callback):
    """Calls `action(trainer)` in the hook named `when`: at `step`, or else at every step."""

    when: str
    action: object
    at: int | None = None

    def __post_init__(self):
        def hook(*_):
            if self.at in (None, self.step):
                self.action(self.trainer)

        setattr(self, self.when, hook)


def killed(when, at):
    """Callbacks that end a run without a save, as SIGKILL would, but leave this process alive."""

    def end(trainer):
        trainer.halt.is_abandoned = True
        raise Stopped(signal.SIGINT)

    return {"kill": Hook(when, end, at)}


@dataclass
class Gradients(Callback):
    """Each step's gradients before clipping, by Hugging Face's names."""

    of_critic: bool = False
    _by_step: dict = field(default_factory=dict)

    def pre_optim_step(self):
        family = self.trainer.source.config.model_type
        module = self.trainer.train_module
        parameters = (module.others["critic"].learner if self.of_critic else module.policy).parameters.items()
        self._by_step[self.step] = {
            hf_name(name, family): get_full_tensor(value.grad).clone()
            for name, value in parameters
            if value.grad is not None
        }

    def __getitem__(self, step):
        return self._by_step[step]


def old_values_of(trainer):
    """The critic's values of each episode, during a step."""
    data = trainer.train_module.progress.data
    return [torch.tensor(datum.inputs["old_values"]) for datum in data if "old_values" in datum.inputs]


def load_reference(folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder, **options)


@functools.cache
def both_models(folder):
    """Ours, and transformers'."""
    return load_model(open_model(ModelSettings(str(folder))), torch.device("cpu"), torch.float32), load_reference(
        folder
    )


def row_of(pairs, device):
    """Of (prompt, completion) pairs."""
    return Row([Datum.of(*pair) for pair in pairs], device)


def gradients_of(model):
    return {hf_name(name, model.hf_config.model_type): value.grad for name, value in named_parameters(model).items()}


def plain_logprobs(model, prompt, completion, temperature=1.0):
    """One sequence, alone."""
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return torch.log_softmax(logits / temperature, -1)[torch.arange(len(completion)), completion]


@torch.no_grad()
def routing_of(model, tokens):
    """The experts that a transformers model chooses, as (tokens, blocks, experts per token)."""
    routing = np.zeros((len(tokens), len(model.model.layers), model.config.num_experts_per_tok), np.int64)
    with contextlib.ExitStack() as hooks:
        for number, block in enumerate(model.model.layers):
            if hasattr(block.mlp, "experts"):
                note = functools.partial(lambda own, _, inputs: np.copyto(own, inputs[1].numpy()), routing[:, number])
                hooks.enter_context(block.mlp.experts.register_forward_pre_hook(note))
        model(torch.tensor([list(tokens)]), use_cache=False)
    return routing


def plain_gradient(model, samples, temperature=None, denominator=None):
    """The policy gradient of traced samples, by default each at its own temperature."""
    model.zero_grad()
    denominator = denominator or sum(len(sample["completion_tokens"]) for sample in samples)
    for sample in samples:
        own = temperature or sample.get("temperature", 1.0)
        logprobs = plain_logprobs(model, sample["prompt_tokens"], sample["completion_tokens"], own)
        (-(sample["advantage"] * logprobs).sum() / denominator).backward()
    return text_gradients(model)


def text_gradients(model):
    """Of a transformers model, without its vision tower."""
    parameters = [(name, value) for name, value in model.named_parameters() if value.grad is not None]
    return {name.replace("language_model.", ""): value.grad.clone() for name, value in parameters}


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def assert_same_gradient(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys()
    assert max(value.abs().max() for value in expected.values()) > 100 * tolerance
    for name in expected:
        torch.testing.assert_close(
            found[name], expected[name], atol=tolerance, rtol=0, msg=lambda text, name=name: f"{name}: {text}"
        )


def rows_while_sampling(monkeypatch):
    """Returns a list that gets (whether it decodes, its tokens) for each pass of the embedded engine's model."""
    passes, copy = [], decoder.sampling_copy

    def note(_, inputs):
        passes.append((isinstance(inputs[0], DecodeLayout), len(inputs[0].tokens)))

    def watched_copy(*arguments):
        model = copy(*arguments)
        model.register_forward_pre_hook(note)
        return model

    monkeypatch.setattr(decoder, "sampling_copy", watched_copy)
    return passes


def arguments_for_vllm(fit, monkeypatch, **settings):
    """Runs as far as the start of the engines."""

    class Starting(Exception):
        pass

    def start_engine(settings, learners, arguments, *rest):
        raise Starting(*arguments)

    monkeypatch.setattr("open_rl.run.engines.start_engine", start_engine)
    monkeypatch.setattr("open_rl.run.machine.find_spec", lambda name: True)
    with pytest.raises(Starting) as starting:
        fit(vllm_num_engines=1, **settings)
    return starting.value.args
