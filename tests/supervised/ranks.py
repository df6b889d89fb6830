"""Run under torchrun with a file of cases: trains each, and saves its gradients beside its run."""

import gc
import json
import sys
from pathlib import Path

import pytest
import torch
from olmo_core.distributed.utils import get_rank

import open_rl
from tests.support import Gradients, killed

gc.freeze()
for settings in json.loads(Path(sys.argv[1]).read_text()):
    if step := settings.pop("kill_at", None):
        with pytest.raises(open_rl.Stopped):
            open_rl.fit(**settings, callbacks=killed("pre_optim_step", step))
    gradients = Gradients()
    result = open_rl.fit(**settings, callbacks={"gradients": gradients})
    if get_rank() == 0:
        torch.save(gradients._by_step, result.output_dir / "gradients.pt")
