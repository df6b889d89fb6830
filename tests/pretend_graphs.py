"""Stand-ins for CUDA graphs and the Triton kernel of decoding, so that the GPU's step runs anywhere."""

import sys
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from open_rl.engines.embedded import decoder, steps
from open_rl.engines.embedded.checked_step import CheckedStep


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        outputs = tree_leaves(result)
        devices = {each.device for each in tree_leaves((args, outputs)) if torch.is_tensor(each) and each.dim()}
        reads_a_value = operation.overloadpacket in (torch.ops.aten._local_scalar_dense, torch.ops.aten.is_nonzero)
        if len(devices) > 1 or reads_a_value:
            raise RuntimeError(f"{operation} is not permitted while a graph is recorded")
        self.calls.append((operation, args, kwargs or {}, outputs))
        return result


class Recorder:
    """Like a CUDA graph, a replay runs no Python of the model: only the same operations, on the same tensors."""

    replays = 0
    is_replaying = False

    def record(self, work):
        work()
        with _Tape() as tape:
            result = work()

        def replay():
            Recorder.replays += 1
            Recorder.is_replaying = True
            anew = {}

            def current(tensors):
                return tree_map_only(torch.Tensor, lambda each: anew.get(id(each), each), tensors)

            for operation, args, kwargs, outputs in tape.calls:
                anew.update(
                    zip(map(id, outputs), tree_leaves(operation(*current(args), **current(kwargs))), strict=True)
                )
            Recorder.is_replaying = False
            return current(result)

        return replay


def paged_attention(q, k, v, states, places, rows, positions, scale, window):
    states.index_copy_(2, places[rows, positions].long(), torch.stack([k, v]).transpose(1, 2))
    keys, values = states[:, :, places[rows].long()].repeat_interleave(q.shape[1] // states.shape[1], 1).transpose(1, 2)
    distance = positions[:, None, None] - torch.arange(places.shape[1], device=q.device)
    scores = (keys * q[:, :, None]).sum(-1).float() * scale
    weights = scores.masked_fill((distance < 0) | (distance >= (window or 2**30)), -torch.inf).softmax(-1)
    return (weights[..., None] * values).sum(2).to(q.dtype)


def install(monkeypatch, attention=paged_attention, on_cpu=True):
    """Decoders that are made from now on use these graphs. With `attention` None, the real kernel runs."""
    monkeypatch.setattr(steps, "GraphRecorder", Recorder)
    monkeypatch.setattr(Recorder, "replays", 0)
    if on_cpu:
        monkeypatch.setattr(decoder, "CheckedStep", lambda _, compiles: CheckedStep(True, compiles))
    if attention:
        module = SimpleNamespace(paged_attention=attention)
        monkeypatch.setitem(sys.modules, "open_rl.model.kernels.paged_attention", module)
