"""`open-rl export`"""

import json
from pathlib import Path

from open_rl.cli.flags import split_flags
from open_rl.errors import InputError
from open_rl.files import check_path
from open_rl.run_folder import RunFolder, check_writable
from open_rl.settings import convert


def describe_options() -> str:
    return "  --step N\n      The checkpoint to export. Unset, it is the newest."


def run(arguments: list[str]) -> None:
    positional, flags = split_flags(arguments)
    if len(positional) != 2 or any(name != "step" or len(words) != 1 for name, words in flags):
        raise InputError("export takes a run's folder, the folder to write, and optionally --step N.")
    check_path(positional[0], "RUN_DIR")
    check_path(positional[1], "OUT")
    step = convert("--step", flags[-1][1][0], int) if flags else None
    folder = RunFolder(Path(positional[0]).expanduser())
    target = Path(positional[1]).expanduser().absolute()
    record = folder.read_record() if folder.record.exists() else None
    if record is None:
        raise InputError(f"{folder.path} holds no run. Give the output_dir of one.")
    check_writable(target, "OUT")
    if target.exists() and any(target.iterdir()):
        raise InputError(f"{target} is not empty, and its content would be lost. Give a new folder.")

    from open_rl.model.export import write_model
    from open_rl.model.weights import hf_tensors
    from open_rl.terminal.display import Task, reporting
    from open_rl.training.checkpoints import CheckpointFolder, Position, damage, read_weights

    checkpoints = CheckpointFolder(folder.recorded_checkpoints(record), record.run_id).by_position()
    position = max(checkpoints, default=None) if step is None else Position(step)
    if position is None or position not in checkpoints:
        whole = ", ".join(str(each.steps) for each in checkpoints if not each.updates)
        hint = f"It has steps {whole}." if whole else "See checkpoint_state_freq."
        raise InputError(f"{folder.path} has no checkpoint{'' if step is None else f' of step {step}'}. {hint}")
    checkpoint = checkpoints[position]
    with reporting(), Task("Exporting", None):
        if problem := damage(checkpoint, with_after_step=False):
            raise InputError(f"{checkpoint} is damaged ({problem}). Choose another with --step.")
        family = json.loads((folder.model_files / "config.json").read_bytes())["model_type"]
        write_model(folder.model_files, hf_tensors(read_weights(checkpoint), family), target)
    print(f"{position} is in {target}")
