"""`open-rl export`"""

import json
import shutil
from pathlib import Path

from open_rl.cli.flags import split_flags
from open_rl.errors import InputError
from open_rl.files import check_path
from open_rl.run_folder import ADAPTER, RunFolder, RunRecord, check_writable
from open_rl.settings import convert


def describe_options() -> str:
    return (
        "  --step N\n      The checkpoint to export. Unset, it is the newest.\n"
        "  --adapter\n      Of a LoRA run, write the adapter in PEFT's format, and not the merged model."
    )


def run(arguments: list[str]) -> None:
    as_adapter = "--adapter" in arguments
    positional, flags = split_flags([argument for argument in arguments if argument != "--adapter"])
    if len(positional) != 2 or any(name != "step" or len(words) != 1 for name, words in flags):
        raise InputError("export takes a run's folder, the folder to write, and optionally --step N and --adapter.")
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
    from open_rl.model.families import TEXT_PARTS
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
        if (checkpoint / ADAPTER).is_dir():
            _export_lora(checkpoint, record, folder.model_files, target, as_adapter)
        elif as_adapter:
            raise InputError(f"{folder.path} was trained without use_peft, and has no adapter. Remove --adapter.")
        else:
            family = json.loads((folder.model_files / "config.json").read_bytes())["model_type"]
            write_model(
                folder.model_files, hf_tensors(read_weights(checkpoint), TEXT_PARTS.get(family, family)), target
            )
    print(f"{position} is in {target}")


def _export_lora(checkpoint: Path, record: RunRecord, model_files: Path, target: Path, as_adapter: bool) -> None:
    import torch

    from open_rl.model.export import replacing_adapter, write_merged_model
    from open_rl.model.settings import ModelSettings
    from open_rl.model.source import open_model
    from open_rl.training.resume import refuse_another_base

    if as_adapter:
        with replacing_adapter(target, model_files) as partial:
            shutil.copytree(checkpoint / ADAPTER, partial, dirs_exist_ok=True)
        return
    # Training has accepted this config, perhaps by one of these settings.
    config = json.loads((model_files / "config.json").read_bytes())
    fields = list(config.get("text_config", config))
    source = open_model(ModelSettings(str(checkpoint), ignore_config_fields=fields, try_untested_family=True))
    refuse_another_base(source, record)
    assert source.adapter is not None
    write_merged_model(model_files, source, source.adapter.load(torch.device("cpu")), target)
