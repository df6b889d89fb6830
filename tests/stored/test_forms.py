"""The form of every stored file is that of the listing for this format version, and a newer version is refused."""

import io
import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemReader

import open_rl
from open_rl import InputError, Stopped
from open_rl.config import SETTINGS, load_config
from open_rl.model.lora import Adapter, AdapterSpec
from open_rl.model.settings import ModelSettings
from open_rl.model.source import open_model
from open_rl.server.checkpoints import STATE, Address, Checkpoints
from open_rl.stored.forms import FORMAT_VERSION
from tests.support import both_models

LISTING = Path(__file__).with_name(f"format_{FORMAT_VERSION}.txt")
ADDRESS = Address(f"{'0' * 32}:train:0", STATE, "state")
# Their keys are the names of metrics, rewards and settings, or they are OLMo-core's own.
OPEN_ENDED = re.compile(
    r"\.(metrics|by_update|shares|rewards|counts|settings|defaults|last_row|so_far|given|pending_\w+|rng|checksums)$"
)
# Whether there are warnings depends on the machine's speed. test_health.py has their form.
LEFT_OUT = re.compile(
    r"\.(log|html|lock|distcp)$|^warnings|tokenizer|chat_template|(^|/|generation_|adapter_)config\.json"
)


def shape_of(value, path):
    """Yields a line for each key, at any depth, with the type of its value."""
    if isinstance(value, dict) and value and not OPEN_ENDED.search(path):
        for key, item in value.items():
            yield from shape_of(item, f"{path}.{key}")
    elif isinstance(value, list | tuple) and value:
        for item in value:
            yield from shape_of(item, f"{path}[]")
    elif isinstance(value, np.ndarray | torch.Tensor):
        yield f"{path}: {value.ndim}-d {value.dtype}"
    else:
        # A class's name is stored, since only a callback of the same class gets the state back.
        yield f"{path}: {value if '.callback_classes.' in path else type(value).__name__}"


def content_of(path):
    if path.name == "after_step.pkl":
        return [torch.load(io.BytesIO(each), weights_only=False) for each in pickle.loads(path.read_bytes())]
    if path.name == ".metadata":
        return dict.fromkeys(FileSystemReader(path.parent).read_metadata().state_dict_metadata)
    if path.name in ("checksums.json", "metrics.jsonl", ".metadata.json"):
        return None
    if path.name == "config.yaml":
        return {name: each for name, each in yaml.safe_load(path.read_text()).items() if name not in SETTINGS}
    readers = {
        ".pt": lambda: torch.load(path, weights_only=False),
        ".json": lambda: json.loads(path.read_text()),
        ".jsonl": lambda: [json.loads(line) for line in path.read_text().splitlines()],
        ".safetensors": lambda: load_file(path) if "adapter" in path.name or "optimizer" in path.name else None,
    }
    return readers[path.suffix]()


def listing_of(folder):
    lines = set()
    for path in Path(folder).rglob("*"):
        name = re.sub(r"step\d+(\+\d+)?", "stepN", str(path.relative_to(folder)))
        if path.is_file() and not LEFT_OUT.search(name):
            lines.update(shape_of(content_of(path), f"{name} "))
    return lines


def save_on_the_server(model, folder):
    adapter = Adapter.new(AdapterSpec(2, 4.0, ("model.layers.0.mlp.up_proj",)), both_models(model)[0], seed=0)
    checkpoints = Checkpoints(folder, open_model(ModelSettings(str(model))))
    checkpoints.save(ADDRESS, adapter, None, {"base_model": "m"}, None, None, overwrite=False)
    return checkpoints


def test_every_stored_form_is_that_of_its_version(unpack, monkeypatch, tmp_path):
    unpack("0.2.0/episodes")
    settings = json.loads(Path("command.json").read_text()) | {"dataset_mixer_eval_list": "eval.jsonl", "beta": 0.1}
    everything = {"advantage_estimator": "gae", "teacher_name_or_path": "talker", "ref_policy_update_freq": 1}
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setenv("STOP", "pre_step 2 SIGTERM")
        open_rl.fit(**settings | everything | {"output_dir": "stopped", "checkpoint_state_freq": 1})
    for steps in (1, 2):
        open_rl.fit(**settings | {"output_dir": "lora", "use_peft": True, "num_training_steps": steps, "save_freq": 2})
    save_on_the_server(Path("model").resolve(), Path("server"))
    Path("texts.jsonl").write_text('{"text": "some words"}\n')
    open_rl.fit(objective="sft", model_name_or_path="talker", dataset_mixer_list="texts.jsonl", output_dir="sft")

    lines = listing_of("stopped") | listing_of("lora") | listing_of("server") | listing_of("sft")
    found = tmp_path / "listing.txt"
    found.write_text("".join(f"{line}\n" for line in sorted(lines)))
    expected = set(LISTING.read_text().splitlines())
    assert sorted(lines ^ expected) == [], f"A stored form has changed. See README.md, and the new listing, {found}."


def test_no_setting_that_runs_have_stored_is_gone():
    """A new setting changes no stored config. One that is renamed or removed needs a migration."""
    stored = Path(__file__).with_name(f"format_{FORMAT_VERSION}_settings.txt").read_text().split()
    assert len(stored) > 100 and set(stored) - SETTINGS.keys() == set()


def raise_the_version(path):
    path.write_text(re.sub(r'(format_version"?: )\d+', r"\g<1>99", path.read_text()))


NEWER = rf"format version 99, and this release reads up to {FORMAT_VERSION}\. Upgrade"


@pytest.mark.parametrize("file", ["run.json", "checkpoints/step1/open_rl.json"])
def test_a_newer_run_is_refused_by_name_and_left_as_it_is(fit, cli, tmp_path, file):
    folder = fit(num_training_steps=1).output_dir
    raise_the_version(folder / file)
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    with pytest.raises(InputError, match=NEWER):
        fit(output_dir=folder)
    with pytest.raises(InputError, match=NEWER):
        fit(resume_from_checkpoint=folder)
    assert re.search(NEWER, cli("export", folder, tmp_path / "out")[2])
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before
    if file == "run.json":
        assert re.search(NEWER, cli("report", folder)[2])
    else:
        with pytest.raises(InputError, match=NEWER):
            fit(model_name_or_path=folder / "checkpoints" / "step1")


def test_a_newer_config_export_or_server_checkpoint_is_refused_by_name(fit, tiny_model, tmp_path):
    folder = fit(num_training_steps=1).output_dir
    raise_the_version(folder / "hf" / "open_rl_export.json")
    with pytest.raises(InputError, match=NEWER):
        fit(output_dir=folder)
    raise_the_version(folder / "config.yaml")
    with pytest.raises(InputError, match=NEWER):
        load_config(folder / "config.yaml")
    checkpoints = save_on_the_server(tiny_model(), tmp_path / "server")
    raise_the_version(next((tmp_path / "server").rglob("checkpoint.json")))
    with pytest.raises(InputError, match=NEWER):
        checkpoints.load(ADDRESS)


def test_config_yaml_keeps_the_users_choices_apart_from_the_machines(fit):
    folder = fit(num_training_steps=1, pack_length=300).output_dir
    stored = yaml.safe_load((folder / "config.yaml").read_text())
    assert (stored["pack_length"], stored["model_dtype"], stored["compile_model"]) == (300, None, None)
    assert (stored["implied"]["model_dtype"], stored["implied"]["compile_model"]) == ("float32", False)
    assert "pack_length" not in stored["implied"]
    config = load_config(folder / "config.yaml", {"vllm_num_engines": 1})
    assert config.engine.uses_vllm and config.model.model_dtype is None and config.learner.pack_length == 300
