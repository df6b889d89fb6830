"""Run under torchrun with a file of cases: trains each, and saves what the tests compare beside its run."""

import json
import sys
from pathlib import Path

import torch
from olmo_core.distributed.utils import all_gather_object, get_rank

import open_rl
from tests.support import Gradients, Hook


def note_layout(trainer):
    policy = trainer.train_module.model.blocks["0"].feed_forward.w1.weight
    mesh = dict(zip(map(str, policy.device_mesh.mesh_dim_names), policy.device_mesh.shape, strict=True))
    notes["layout"] = {"mesh": mesh, "share": policy.to_local().numel() / policy.numel()}
    others = {
        "reference": trainer.train_module.reference,
        "critic": getattr(trainer.train_module.critic, "model", None),
    }
    for name, model in others.items():
        if model:
            weight = model.blocks["0"].feed_forward.w1.weight
            notes[f"{name} layout"] = (weight.device_mesh, weight.placements) == (policy.device_mesh, policy.placements)
    trainer.train_module.model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0].tokens)))


def note_values(trainer):
    notes["values"] = [episode.old_values for episode in trainer.data_loader.batch["episodes"]]


for settings in json.loads(Path(sys.argv[1]).read_text()):
    gradients, notes, rows = Gradients(), {}, []
    gradients.of_critic = "critic_name_or_path" in settings
    hooks = {
        "gradients": gradients,
        "layout": Hook("pre_train", note_layout),
        "values": Hook("pre_optim_step", note_values),
    }
    result = open_rl.fit(**settings, callbacks=hooks)
    notes |= {"gradients": gradients._by_step, "rows": all_gather_object(rows)}
    if get_rank() == 0:
        torch.save(notes, result.output_dir / "notes.pt")
