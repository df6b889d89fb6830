"""Says which setting to lower when memory runs out."""

import contextlib
import traceback
from collections.abc import Iterator

import torch

from open_rl.errors import RunError, first_line

# By the innermost of these files that was running.
_ADVICE = {
    "embedded.py": ("sampling", "Lower kv_cache_gib."),
    "micro_batches.py": (
        "training",
        "Lower pack_length or per_device_train_batch_size, or turn gradient_checkpointing on.",
    ),
    "learners.py": ("loading the models", "Raise num_learners_per_node and fsdp_shard_degree, or use a smaller model."),
}


@contextlib.contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        files = [frame.filename.rpartition("/")[2] for frame in traceback.extract_tb(error.__traceback__)]
        found = (_ADVICE[file] for file in reversed(files) if file in _ADVICE)
        phase, fix = next(found, ("running", _ADVICE["micro_batches.py"][1]))
        raise RunError(
            f"Out of memory while {phase}. {fix} `open-rl check` estimates the need. ({first_line(error):.200})"
        ) from error
