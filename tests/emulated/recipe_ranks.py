"""One learner of `test_recipes`: trains each case of a file, and saves what the tests compare beside its run."""

import json
import sys
from pathlib import Path

import torch
from olmo_core.distributed.utils import get_rank

import open_rl
from tests.emulated import patches
from tests.support import Gradients

launches = patches.interpret_triton()
for settings in json.loads(Path(sys.argv[1]).read_text()):
    gradients = Gradients()
    graphs_before = patches.compiled_graphs()
    launches.clear()
    result = open_rl.fit(**settings, callbacks={"gradients": gradients})
    if get_rank() == 0:
        notes = {"gradient": gradients[1], "graphs": patches.compiled_graphs() - graphs_before, "kernels": [*launches]}
        torch.save(notes, result.output_dir / "notes.pt")
