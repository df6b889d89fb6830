"""Rank 0 of 16, over a fake process group: what is compiled and which collectives run, on real meshes."""

import collections
import dataclasses
import functools

import pytest
import torch
import torch.distributed as dist
from olmo_core.distributed.parallel import get_world_mesh
from transformers import AutoConfig

from open_rl.learner.learner import Learner
from open_rl.learner.micro_batch import Losses
from open_rl.learner.parallelism import Parallelism
from open_rl.learner.settings import LearnerSettings
from open_rl.model.architecture import build_transformer
from open_rl.model.compiler import forget_compiled
from open_rl.types import Datum
from tests import tiny
from tests.emulated import patches
from tests.support import row_of

CPU, LAYERS = torch.device("cpu"), 3
MESHES = {
    "fsdp": ({}, {"dp": 16}),
    "hsdp": ({"fsdp_shard_degree": 4}, {"dp_replicate": 4, "dp_shard": 4}),
    "fsdp and tp": ({"tensor_parallel_degree": 2}, {"dp": 8, "tp": 2}),
    "hsdp and tp": ({"tensor_parallel_degree": 2, "fsdp_shard_degree": 4}, {"dp_replicate": 2, "dp_shard": 4, "tp": 2}),
}
SAVINGS = {
    "keeping all": {},
    "checkpointing": {"gradient_checkpointing": True},
    "budget": {"activation_memory_budget": 0.5},
    "checkpointing and budget": {"gradient_checkpointing": True, "activation_memory_budget": 0.5},
}


@pytest.fixture(scope="module", autouse=True)
def fake_group():
    patches.join_fake_group(16)


@pytest.fixture(autouse=True)
def without_kernels(monkeypatch):
    """Tracing and the memory budget are real. No code is generated, which the other files cover."""
    compile_with = functools.partial(torch.compile, backend="aot_eager_decomp_partition")
    monkeypatch.setattr(torch, "compile", lambda function, options, **rest: compile_with(function, **rest))
    forget_compiled()


def build(family, **settings):
    """As a GPU would: in bfloat16, and compiled unless the settings say otherwise."""
    settings = LearnerSettings(num_learners_per_node=[8, 8], **settings)
    settings = dataclasses.replace(settings, compile_model=settings.compiles(has_gpu=True))
    parallelism = Parallelism.build(settings)
    model = build_transformer(
        AutoConfig.for_model(family, **tiny.SHAPE | {"num_hidden_layers": LAYERS}), torch.bfloat16
    )
    parallelism.apply(model)
    model.to_empty(device=CPU)
    model._device = CPU
    return model, parallelism


@pytest.mark.parametrize(
    ("mesh", "saving"),
    [(mesh, saving) for mesh in MESHES for saving in SAVINGS if not ("tp" in mesh and "budget" in saving)],
)
def test_each_accepted_combination_trains_on_a_fixed_number_of_graphs(mesh, saving):
    family = "olmo2" if "checkpointing" in saving else "qwen3"
    model, parallelism = build(family, **MESHES[mesh][0], **SAVINGS[saving])
    assert dict(zip(parallelism.mesh.mesh_dim_names, parallelism.mesh.shape, strict=True)) == MESHES[mesh][1]
    assert get_world_mesh() is parallelism.mesh
    before = patches.compiled_graphs()
    for length, is_trained in [(40, False), (32, True), (51, True), (16, True), (77, False)]:
        with torch.set_grad_enabled(is_trained):
            logprobs = row_of([([0], [1] * length)], CPU).logprobs(model, 1.0)
        if is_trained:
            logprobs.sum().backward()
        model.reshard_all()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert patches.compiled_graphs() - before == (0 if "tp" in mesh else 4)


@pytest.mark.parametrize("mesh", ["hsdp", "hsdp and tp"])
def test_replicas_all_reduce_once_however_many_rows_there_are(mesh, monkeypatch):
    model, parallelism = build("llama", **MESHES[mesh][0], compile_model=False)
    replicas, all_reduce = parallelism.mesh["dp_replicate"].get_group(), dist.all_reduce
    calls = collections.Counter()

    def counting(*arguments, group=None, **options):
        calls["across replicas"] += group is replicas
        return all_reduce(*arguments, group=group, **options)

    def loss(batch):
        calls["rows"] += 1
        return Losses(batch.logprobs())

    monkeypatch.setattr(dist, "all_reduce", counting)
    monkeypatch.setattr("open_rl.learner.learner.all_gather_object", lambda own, group: [own])
    count = 3 * dist.get_world_size(parallelism.dp_group)
    data = [Datum.of([number, 1], [2, 3]).with_inputs(weights=1.0) for number in range(count)]
    Learner(model, 1, parallelism.dp_group).forward_backward(data, loss)
    # One for each block, the embeddings and the output layer.
    assert calls == {"rows": 3, "across replicas": LAYERS + 2}
