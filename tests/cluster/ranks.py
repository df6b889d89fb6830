"""Run under torchrun with a file of cases: trains each, and saves what the tests compare beside its run."""

import gc
import json
import sys
from pathlib import Path

import pytest
import torch
from olmo_core.distributed.utils import all_gather_object, get_local_tensor, get_rank
from olmo_core.train.callbacks import Callback

import open_rl
from open_rl.model.names import linear_layers
from open_rl.processes.on_demand import OnDemand
from open_rl.rewards.scorer import Scorer
from open_rl.stored import checkpoints, shared_reading
from tests.support import Gradients, Hook, old_values_of


def a_matrix_of(model):
    return next(layer.weight for name, layer in linear_layers(model).items() if name.endswith("q_proj"))


def note_layout(trainer):
    policy = a_matrix_of(trainer.train_module.model)
    mesh = dict(zip(map(str, policy.device_mesh.mesh_dim_names), policy.device_mesh.shape, strict=True))
    notes["layout"] = {"mesh": mesh, "share": policy.to_local().numel() / policy.numel()}
    stacks = [value for name, value in trainer.train_module.policy.parameters.items() if ".experts." in name]
    notes["stored experts"] = [(len(stack.to_local()), stack.to_local().numel() / stack.numel()) for stack in stacks]
    for name, module in trainer.train_module.model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(note_gathered_experts)
    estimators = trainer.data_loader.estimators
    others = {
        "reference": getattr(trainer.train_module.reference, "model", None),
        **{type(each).__name__.lower(): each.learner.model for each in estimators if hasattr(each, "learner")},
    }
    for name, model in others.items():
        if model:
            weight = a_matrix_of(model)
            notes[f"{name} layout"] = (weight.device_mesh, weight.placements) == (policy.device_mesh, policy.placements)
    trainer.train_module.model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0].tokens)))


def note_gathered_experts(experts, _):
    notes["gathered experts"] = tuple(get_local_tensor(experts.down_proj).shape)


def note_values(trainer):
    notes["values"] = old_values_of(trainer)


class Steering(Callback):
    """Reads the samples on every rank, or on the second alone, and edits the episodes."""

    def __init__(self, reading_ranks):
        self.reading_ranks, self.seen, self.batches = reading_ranks, [], []

    def pre_step(self, batch):
        self.batches.append(batch)
        if get_rank() in self.reading_ranks:
            for group in batch["groups"]:
                for sample in group.samples:
                    self.seen.append([group.prompt.tokens, sample.completion.tokens, sample.text, sample.score.reward])
        if 0 in self.reading_ranks:
            if get_rank() == 1:
                own = batch["episodes"][0]
                group = next(group for group in batch["groups"] if not group.is_filtered)
                rewards = [sample.score.reward for sample in group.samples]
                assert own.advantages[0] == pytest.approx(own.reward - sum(rewards) / len(rewards), abs=1e-6)
            for episode in batch["episodes"]:  # The other rank must not find this in what it fetches.
                episode.advantages *= 3
                episode.loss_mask[1:] = False


class Rescoring(Callback):
    """Uses every steering call, on every rank, as a researcher would write it."""

    def __init__(self):
        self.seen = []

    def pre_train(self):
        if self.step == 0:
            self.trainer.data_loader.set_sampling(temperature=0.7, response_length=5)
            self.trainer.data_loader.set_prompt_weights(dict.fromkeys(range(4), 0))

    def post_score(self, groups):
        for sample in (sample for group in groups for sample in group.samples):
            self.seen.append(sample.score.reward)
            sample.score.reward = sample.completion.tokens[0] / 64

    def pre_step(self, batch):
        self.seen += [sample.score.reward for group in batch["groups"] for sample in group.samples]


def count_calls(owner, name):
    """Returns the list that gets each call's arguments."""
    calls, function = [], getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: calls.append(arguments) or function(*arguments, **options))
    return calls


gc.freeze()  # The Trainer collects garbage after each run, and need not go through the libraries each time.
watched = {
    "fetches": count_calls(OnDemand, "fetch"),
    "scorers": count_calls(Scorer, "__init__"),
    "checksummed": count_calls(checkpoints, "checksums"),
    "verified": count_calls(shared_reading, "checksums"),
}
for settings in json.loads(Path(sys.argv[1]).read_text()):
    gradients, notes, rows = Gradients(), {}, []
    gradients.of_critic = "critic_name_or_path" in settings
    hooks = {
        "gradients": gradients,
        "layout": Hook("pre_train", note_layout),
        "values": Hook("pre_optim_step", note_values),
        "steering": Steering(settings.pop("reading_ranks", [])),
    }
    if settings.pop("rescoring", False):
        hooks["rescoring"] = Rescoring()
    for calls in watched.values():
        calls.clear()
    result = open_rl.fit(**settings, callbacks=hooks)
    notes |= {"gradients": gradients._by_step, "rows": all_gather_object(rows)}
    own = {"fetches": len(watched["fetches"]), "scorers": len(watched["scorers"]), "seen": hooks["steering"].seen}
    own["rescored"] = hooks["rescoring"].seen if "rescoring" in hooks else None
    own["checksummed"] = [path.name for _, files in watched["checksummed"] for path in files]
    own["verified"] = [str(path.relative_to(folder)) for folder, files in watched["verified"] for path in files]
    if get_rank() == 1 and not own["fetches"]:
        with pytest.raises(open_rl.RunError, match="after that batch's step"):
            hooks["steering"].batches[0]["groups"]
    notes["by rank"] = all_gather_object(own)
    if get_rank() == 0:
        torch.save(notes, result.output_dir / "notes.pt")
