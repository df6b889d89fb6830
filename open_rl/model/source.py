"""The model that a run starts from: everything about it that can be known without its weights."""

import copy
import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from open_rl.errors import InputError, first_line
from open_rl.files import read_json
from open_rl.model.adapter_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BaseName, StoredAdapter, base_of
from open_rl.model.checkpoint_files import WEIGHTS, is_checkpoint, our_model_files
from open_rl.model.config_check import check_config, check_family, refuse_what_must_be_off
from open_rl.model.context import context_fields, longest_context
from open_rl.model.downloads import fetch_weights, find_snapshot, has_weights, is_local
from open_rl.model.families import TESTED, TEXT_PARTS
from open_rl.model.olmo_config import as_hf_config, tokenizer_name
from open_rl.model.settings import ModelSettings
from open_rl.model.stored_form import text_prefix
from open_rl.pictures.processor import CONFIG_FILES, PROCESSORS, PictureProcessor
from open_rl.stored.folder import RunFolder
from open_rl.stored.forms import ADAPTER

TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tokenizer.model"),
    *("vocab.json", "merges.txt", "chat_template.jinja"),
)
PROCESSOR_TEMPLATE = "chat_template.json"
PROCESSOR_FILES = (*CONFIG_FILES, "video_preprocessor_config.json", PROCESSOR_TEMPLATE)


@dataclass
class ModelSource:
    """A model's config, tokenizer and files, with no weights loaded."""

    name: str
    folder: Path
    """Where config.json is: a local folder, or the hub's snapshot, which may hold no weights yet."""
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    generation_config: dict[str, Any] | None
    tokenizer_folder: Path
    raw_config: dict[str, Any]
    """Its config.json, in Hugging Face's terms."""
    checkpoint: Path | None = None
    """Where the weights are, if they are a checkpoint's."""
    revision: str | None = None
    adapter: StoredAdapter | None = None
    """Set if an adapter was named. The other fields then describe its base model."""
    processor: PictureProcessor | None = None
    """A multimodal model's processor of pictures."""

    @property
    def is_local(self) -> bool:
        return is_local(self.name)

    @property
    def is_multimodal(self) -> bool:
        """Whether it has a vision tower. If so, `config` is that of its text part."""
        return self.raw_config["model_type"] in TEXT_PARTS

    @property
    def as_base(self) -> BaseName:
        """How an adapter refers to this model, from any working directory."""
        name = str(Path(self.name).expanduser().resolve()) if self.is_local else self.name
        return BaseName(name, self.revision, text_prefix(self.raw_config["model_type"]) if self.is_multimodal else None)

    def as_merged(self) -> "ModelSource":
        """Returns the source of the model with its adapter merged, which may need an output layer of its own."""
        if not (self.adapter and self.adapter.spec.unties(self.config)):
            return self
        config = copy.deepcopy(self.config)
        config.tie_word_embeddings = False
        return dataclasses.replace(self, config=config, raw_config=untied(self.raw_config))

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The ids that end a sample. Nothing else is taken from the generation config."""
        declared = (self.generation_config or {}).get("eos_token_id", self.config.eos_token_id)
        return tuple(sorted({*as_id_list(declared), *as_id_list(self.tokenizer.eos_token_id)}))

    def weight_files(self) -> list[Path]:
        """Returns the files of the weights, and downloads them if need be."""
        if self.checkpoint:
            return sorted((self.checkpoint / WEIGHTS).glob("*.distcp"))
        return fetch_weights(self.name, self.folder)


def as_id_list(ids: int | list[int] | None) -> list[int]:
    """Returns a field such as `eos_token_id` as a list, whichever of its three forms it has."""
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]


def open_relative(name: str, setting_name: str, policy: ModelSource, settings: ModelSettings) -> ModelSource:
    """Opens a critic, a reference or a teacher. It reads the policy's token ids, so it must share its vocabulary."""
    own = dataclasses.replace(
        settings, model_name_or_path=name, model_revision=None, tokenizer_name_or_path=None, tokenizer_revision=None
    )
    as_critic = setting_name == "critic_name_or_path"
    try:
        relative = open_model(own, as_critic, relative_of=policy)
    except InputError as error:
        raise InputError(str(error).replace("model_name_or_path", setting_name)) from error
    family = relative.config.model_type
    if as_critic and family not in (*TESTED, policy.config.model_type):  # It has no log-probs that could be checked.
        raise InputError(f"{name} is of the untested family {family}. As {setting_name}, use the policy's family.")
    # It may know further tokens, as an instruction-tuned model does beside its base.
    known = relative.tokenizer.get_vocab()
    is_same = all(known.get(token) == number for token, number in policy.tokenizer.get_vocab().items())
    # Rows beyond the last token are padding, of which it may have fewer.
    needed_rows = min(max(policy.tokenizer.get_vocab().values()) + 1, policy.config.vocab_size)
    if not is_same or relative.config.vocab_size < needed_rows:
        raise InputError(f"{name} has another vocabulary than {policy.name}. Set {setting_name} to a relative of it.")
    return relative


def open_model(settings: ModelSettings, as_critic: bool = False, relative_of: ModelSource | None = None) -> ModelSource:
    """Opens a model, with its adapter if it has one. A folder without a tokenizer gets that of `relative_of`."""
    name = settings.require_name()
    folder = _find_folder(name, settings)
    if is_checkpoint(folder) and (folder / ADAPTER).is_dir():
        return _open_adapted(folder / ADAPTER, settings, as_critic, relative_of)
    if is_checkpoint(folder) or not (folder / ADAPTER_CONFIG).is_file():
        return _open_without_adapter(folder, settings, as_critic, relative_of)

    # As in transformers, an adapter goes on the weights beside it in a local folder, else on the base that it names.
    if not is_local(name):
        find_snapshot(name, folder.name, [ADAPTER_WEIGHTS, *TOKENIZER_FILES])
    elif has_weights(folder) and (folder / "config.json").is_file():
        source = _open_without_adapter(folder, settings, as_critic, relative_of)
        source.adapter = StoredAdapter.open(folder, source.config)
        return source
    return _open_adapted(folder, settings, as_critic, relative_of)


def open_base(settings: ModelSettings, as_critic: bool = False, relative_of: ModelSource | None = None) -> ModelSource:
    """Opens the model that an adapter goes on. As in transformers, another adapter beside its weights is left out."""
    name = settings.require_name()
    folder = _find_folder(name, settings)
    is_only_an_adapter = (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file()
    if is_only_an_adapter or (is_checkpoint(folder) and (folder / ADAPTER).is_dir()):
        raise InputError(f"{name} is an adapter too. Merge it into its own base first.")
    return _open_without_adapter(folder, settings, as_critic, relative_of)


def _open_without_adapter(
    folder: Path, settings: ModelSettings, as_critic: bool, relative_of: ModelSource | None
) -> ModelSource:
    """Opens a Hugging Face folder or a checkpoint, and ignores any adapter in it."""
    name = settings.require_name()
    checkpoint = folder if is_checkpoint(folder) else None
    folder = (checkpoint and our_model_files(checkpoint)) or folder
    if not (folder / "config.json").is_file():
        raise InputError(f"{name} has no config.json. {_what_to_name(folder)}")

    raw_config = read_json(folder / "config.json")
    own_tokenizer = name if checkpoint is None else str(folder)
    has_tokenizer = not is_local(name) or any(folder.glob("tokenizer*"))
    is_olmo_cores = checkpoint is not None and "model" in raw_config
    if is_olmo_cores:
        if not has_tokenizer and (identifier := tokenizer_name(raw_config)):
            own_tokenizer = identifier
            has_tokenizer = True
        raw_config = as_hf_config(raw_config, name)
    check_family(raw_config, name, settings.try_untested_family)
    try:
        if is_olmo_cores:
            config = AutoConfig.for_model(**copy.deepcopy(raw_config))
        else:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"transformers cannot read the config of {name}: {' '.join(str(error).split())}") from error
    whole_config = config
    if config.model_type in TEXT_PARTS:
        refuse_what_must_be_off(raw_config, name)
        config = _text_part(config, raw_config)
    text_fields = raw_config.get("text_config", raw_config)
    check_config(config, text_fields, name, settings.ignore_config_fields, as_critic)
    context = longest_context(config, settings.max_position_embeddings, name)
    if context > config.max_position_embeddings:
        # vLLM allows no more than config.json states.
        raw_config = with_text_fields(raw_config, **context_fields(config, text_fields, context))
        config.max_position_embeddings = context

    generation_file = folder / "generation_config.json"
    generation_config = read_json(generation_file) if generation_file.is_file() else None
    if relative_of and not has_tokenizer:
        tokenizer = relative_of.tokenizer
        tokenizer_folder = relative_of.tokenizer_folder
    else:
        chosen = own_tokenizer if settings.tokenizer_name_or_path in (None, name) else settings.tokenizer_name_or_path
        tokenizer = _load_tokenizer(str(chosen), settings)
        is_with_model = chosen == name and not settings.tokenizer_revision
        tokenizer_folder = folder if is_with_model else _tokenizer_folder(str(chosen), settings.tokenizer_revision)
    processor = None
    if kind := PROCESSORS.get(whole_config.model_type):
        processor = kind(folder, whole_config, tokenizer, settings.mm_processor_kwargs)
        if not tokenizer.chat_template and (folder / PROCESSOR_TEMPLATE).is_file():
            tokenizer.chat_template = read_json(folder / PROCESSOR_TEMPLATE).get("chat_template")
    return ModelSource(
        name=name,
        folder=folder,
        config=config,
        tokenizer=tokenizer,
        generation_config=generation_config,
        tokenizer_folder=tokenizer_folder,
        raw_config=raw_config,
        checkpoint=checkpoint,
        revision=settings.model_revision,
        processor=processor,
    )


def _open_adapted(
    folder: Path, settings: ModelSettings, as_critic: bool, relative_of: ModelSource | None
) -> ModelSource:
    """Opens an adapter, with the base model that it names.

    The adapter's own tokenizer wins over the base model's, since training may have given it another template.
    """
    base = base_of(folder)
    changes: dict[str, Any] = {"model_name_or_path": base.name_or_path, "model_revision": base.revision}
    own_files = (is_checkpoint(folder.parent) and our_model_files(folder.parent)) or folder
    if settings.tokenizer_name_or_path in (None, settings.model_name_or_path):
        changes["tokenizer_name_or_path"] = str(own_files) if any(own_files.glob("tokenizer*")) else None
    try:
        source = open_base(dataclasses.replace(settings, **changes), as_critic, relative_of)
    except InputError as error:
        raise InputError(
            f"{settings.model_name_or_path} is an adapter, whose base model is the base_model_name_or_path in "
            f"{folder / ADAPTER_CONFIG}. That cannot be used: {error} If the base has moved, `open-rl export` "
            "takes its new place as --model_name_or_path."
        ) from error
    if source.processor and any((own_files / name).is_file() for name in CONFIG_FILES):
        source.processor.folder = own_files
    if (own_files / "generation_config.json").is_file():
        source.generation_config = read_json(own_files / "generation_config.json")
    source.adapter = StoredAdapter.open(folder, source.config)
    return source


def untied(raw_config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config.json of the same model with an output layer of its own."""
    return with_text_fields(raw_config, tie_word_embeddings=False) | {"tie_word_embeddings": False}


def with_text_fields(raw_config: dict[str, Any], **fields: Any) -> dict[str, Any]:
    if "text_config" in raw_config:
        return raw_config | {"text_config": raw_config["text_config"] | fields}
    return raw_config | fields


def _text_part(whole: PreTrainedConfig, raw_config: dict[str, Any]) -> PreTrainedConfig:
    """Returns the config of a multimodal model's language model, with what only the outer one says."""
    text = copy.deepcopy(whole.get_text_config())
    text.tie_word_embeddings = raw_config.get("tie_word_embeddings", text.tie_word_embeddings)
    text.eos_token_id = raw_config.get("eos_token_id", text.eos_token_id)
    text.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[text.model_type]]
    return text


def _find_folder(name: str, settings: ModelSettings) -> Path:
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise InputError(f"There is no model folder {name}. Set model_name_or_path to a folder or a hub id.")
    configs = ["config.json", "generation_config.json", ADAPTER_CONFIG, *PROCESSOR_FILES]
    return find_snapshot(name, settings.model_revision, configs)


def _what_to_name(folder: Path) -> str:
    if RunFolder(folder).record.exists() or any(map(is_checkpoint, folder.glob("step*"))):
        return "Set model_name_or_path to one checkpoint, such as RUN/checkpoints/step200, or to an export, RUN/hf."
    if is_checkpoint(folder):
        return "An OLMo-core checkpoint needs the one that ConfigSaverCallback writes."
    return "Set model_name_or_path to a Hugging Face model."


def _tokenizer_folder(name: str, revision: str | None) -> Path:
    """Returns where the tokenizer's files are, once it has been loaded."""
    if is_local(name):
        return Path(name).expanduser()
    cached = (
        try_to_load_from_cache(name, file, revision=revision)
        for file in ("tokenizer_config.json", "tokenizer.json", "config.json")
    )
    return next(Path(path).parent for path in cached if isinstance(path, str))


def _load_tokenizer(name: str, settings: ModelSettings) -> PreTrainedTokenizerBase:
    fix = "Set tokenizer_name_or_path to a hub id or a folder that has one."
    revision = settings.tokenizer_revision
    if not revision and name == settings.model_name_or_path:
        revision = settings.model_revision
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            str(Path(name).expanduser()),
            revision=revision,
            trust_remote_code=settings.trust_remote_code,
        )
    except Exception as error:
        if "trust_remote_code" in str(error) and not settings.trust_remote_code:
            raise InputError(
                f"The tokenizer of {name} has code of its own. Read it, and set trust_remote_code."
            ) from error
        raise InputError(f"Cannot load a tokenizer from {name} ({first_line(error)}). {fix}") from error
    # Without tokenizer files, transformers builds an empty tokenizer of the model's family.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"{name} holds no tokenizer. {fix}")
    return tokenizer
