"""Run under torchrun with a file of settings: the second rank fails in a forward pass, while the first waits for it."""

import json
import sys
from datetime import timedelta
from pathlib import Path

from olmo_core.distributed.utils import get_rank

import open_rl
from open_rl.training import hooks
from tests.support import Hook


def fail(*_):
    raise ValueError("Only this rank fails.")


def break_the_second_rank(trainer):
    if get_rank() == 1:
        trainer.train_module.model.register_forward_pre_hook(fail, prepend=True)


hooks._PATIENCE_ELSEWHERE = timedelta(seconds=1)
open_rl.fit(**json.loads(Path(sys.argv[1]).read_text()), callbacks={"break": Hook("pre_train", break_the_second_rank)})
