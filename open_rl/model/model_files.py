"""Everything in an export but the weights: the source's own files, with only what training has changed.

Saving them through transformers would write its own version's format, which earlier versions misread or refuse.
"""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, processors

from open_rl.files import copy_folder, replacing_folder, write_failure
from open_rl.model.source import (
    PROCESSOR_FILES,
    PROCESSOR_TEMPLATE,
    TOKENIZER_FILES,
    ModelSource,
    as_id_list,
    with_text_fields,
)
from open_rl.model.stored_form import FORM_FILE, UNTRAINED_FILE, keep_trained_tower, write_form
from open_rl.model.weights import open_files
from open_rl.pictures.processor import PictureProcessor

_MORE_TEMPLATES = "additional_chat_templates"


def write_model_files(
    source: ModelSource,
    folder: Path,
    stop_ids: Sequence[int] = (),
    chat_template: str | None = None,
    bos_before_text: bool = False,
) -> None:
    """Writes all of the model's files but its weights. Exports copy `folder`, so they need no source.

    `stop_ids`, `chat_template` and `bos_before_text` are what training used beyond the source's own.
    """
    try:
        with replacing_folder(folder) as partial:
            _write_config(source, partial)
            _write_generation_config(source, partial, stop_ids)
            _copy_tokenizer(source, partial)
            _keep_what_is_not_trained(source, partial)
            if chat_template is not None:
                _set_template(partial, chat_template)
            if bos_before_text:
                _add_bos(source, partial)
    except OSError as error:
        raise write_failure(folder, error) from error


def files_for_vllm(source: ModelSource, model_files: Path) -> Path:
    """Returns the folder to serve in a run without pictures. For a multimodal model it writes one of the text part."""
    if not source.is_multimodal:
        return model_files
    folder = model_files.with_name("text_model_files")
    with replacing_folder(folder) as partial:
        _copy_tokenizer(source, partial)
        source.config.save_pretrained(partial)
    return folder


def _keep_what_is_not_trained(source: ModelSource, folder: Path) -> None:
    for name in (FORM_FILE, UNTRAINED_FILE):
        if (source.folder / name).is_file():
            shutil.copyfile(source.folder / name, folder / name)
    if source.processor:
        _copy_processor(source.processor, folder)
    if not source.checkpoint:
        write_form(open_files(source), folder)
    elif source.processor:
        keep_trained_tower(open_files(source), folder)


def _copy_processor(processor: PictureProcessor, folder: Path) -> None:
    """Copies its files with `mm_processor_kwargs` filled in, so that an export sees pictures as training did."""
    for name in PROCESSOR_FILES:
        if (processor.folder / name).is_file():
            shutil.copyfile(processor.folder / name, folder / name)
    if not processor.options:
        return
    whole = _read(folder / "processor_config.json")
    if "image_processor" in whole:
        whole["image_processor"] |= processor.options
        _write(folder / "processor_config.json", whole)
    if alone := _read(folder / "preprocessor_config.json"):
        _write(folder / "preprocessor_config.json", alone | processor.options)


def _write_config(source: ModelSource, folder: Path) -> None:
    config = source.raw_config
    # RL's updates are small, and bfloat16 would round many of them away. The key was renamed in transformers 4.56.
    keys = [key for key in ("torch_dtype", "dtype") if key in config] or ["torch_dtype"]
    in_text_part = [key for key in ("torch_dtype", "dtype") if key in config.get("text_config", {})]
    config = with_text_fields(config, **dict.fromkeys(in_text_part, "float32"))
    _write(folder / "config.json", config | dict.fromkeys(keys, "float32"))


def _write_generation_config(source: ModelSource, folder: Path, stop_ids: Sequence[int]) -> None:
    config = source.generation_config
    declared = as_id_list(config.get("eos_token_id") if config else source.config.eos_token_id)
    if added := [number for number in stop_ids if number not in declared]:
        # Without a file of its own, transformers would have taken these from config.json.
        implied = {key: getattr(source.config, key, None) for key in ("bos_token_id", "pad_token_id")}
        config = {**(implied if config is None else config), "eos_token_id": declared + added}
    if config is not None:
        _write(folder / "generation_config.json", config)


def _copy_tokenizer(source: ModelSource, folder: Path) -> None:
    origin = source.tokenizer_folder
    settings = _read(origin / "tokenizer_config.json")
    names = {*TOKENIZER_FILES, *source.tokenizer.vocab_files_names.values()}
    if "auto_map" in settings:
        names |= {path.name for path in origin.glob("*.py")}
    for name in names:
        if (origin / name).is_file():
            shutil.copyfile(origin / name, folder / name)
    if (origin / _MORE_TEMPLATES).is_dir():
        copy_folder(origin / _MORE_TEMPLATES, folder / _MORE_TEMPLATES)
    if origin != source.folder and "tokenizer_class" not in settings:
        # It was chosen by another model's config.json than the one beside it now.
        _write(folder / "tokenizer_config.json", {**settings, "tokenizer_class": type(source.tokenizer).__name__})


def _set_template(folder: Path, template: str) -> None:
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    shutil.rmtree(folder / _MORE_TEMPLATES, ignore_errors=True)
    (folder / PROCESSOR_TEMPLATE).unlink(missing_ok=True)
    settings = _read(folder / "tokenizer_config.json")
    if "chat_template" in settings:
        _write(folder / "tokenizer_config.json", {**settings, "chat_template": template})


def _add_bos(source: ModelSource, folder: Path) -> None:
    """Has the tokenizer put BOS before any text. Some classes read that from the one file, and some from the other."""
    _write(folder / "tokenizer_config.json", {**_read(folder / "tokenizer_config.json"), "add_bos_token": True})
    if (path := folder / "tokenizer.json").is_file():
        tokenizer = Tokenizer.from_file(str(path))
        bos = str(source.tokenizer.bos_token)
        special = [(bos, source.tokenizer.bos_token_id)]
        tokenizer.post_processor = processors.TemplateProcessing([bos, "$A"], [bos, "$A", bos, "$B"], special)
        tokenizer.save(str(path))


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _write(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
