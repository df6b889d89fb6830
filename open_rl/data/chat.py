"""Turns messages into a prompt's token ids."""

import datetime
import functools
import hashlib
from pathlib import Path
from typing import TYPE_CHECKING

from open_rl.data.settings import DataSettings
from open_rl.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Some templates write the date. Prompts must not change from one day to the next, or a run could not resume.
_FIXED_DATE = datetime.datetime(2026, 1, 1)
_BOXED = r"\n\nPlease reason step by step, and put your final answer within \\boxed{}"


def _chatml(after_user_turn: str) -> str:
    return (
        "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' + turn.content }}"
        f"{{% if turn.role == 'user' %}}{{{{ '{after_user_turn}' }}}}{{% endif %}}"
        "{{ '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )


TEMPLATES = {
    "plain": "{{ messages | map(attribute='content') | join('\\n\\n') }}",
    "chatml": _chatml(""),
    "qwen_instruct_user_boxed_math": _chatml(_BOXED),
}


class PromptEncoder:
    """A chosen template is set on the tokenizer, so that exported models carry it."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", settings: DataSettings) -> None:
        if name := settings.chat_template_name:
            fix = f"Give a Jinja file's path, or one of {', '.join(TEMPLATES)}."
            tokenizer.chat_template = TEMPLATES.get(name) or _read_text(name, "chat_template_name", fix)
        self.tokenizer = tokenizer
        self.template = tokenizer.get_chat_template() if tokenizer.chat_template else TEMPLATES["plain"]
        self.system_prompt = read_system_prompt(settings)
        if settings.add_bos and tokenizer.bos_token_id is None:
            raise InputError("add_bos is on, but the tokenizer has no BOS token. Turn add_bos off.")
        # Plain text starts as the tokenizer would start it; a chat template writes its own BOS.
        starts_with_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        self.add_bos = settings.add_bos or (self.template == TEMPLATES["plain"] and starts_with_bos)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes whenever the same messages could give other tokens."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else sorted(self.tokenizer.get_vocab().items())
        parts = (
            rules,
            type(self.tokenizer).__name__,
            self.tokenizer.special_tokens_map,
            self.template,
            self.system_prompt,
            self.add_bos,
        )
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def encode(self, conversations: list[list[dict[str, str]]]) -> list[list[int]]:
        conversations = [with_system_prompt(turns, self.system_prompt) for turns in conversations]
        try:
            texts = self.tokenizer.apply_chat_template(
                conversations,
                chat_template=self.template,
                add_generation_prompt=True,
                tokenize=False,
                strftime_now=_FIXED_DATE.strftime,
            )
        except Exception as error:  # A template can raise whatever its expressions do.
            raise InputError(f"The chat template failed: {error}. Mend the data, or set chat_template_name.") from None
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False)["input_ids"]
        return [self._with_one_bos(tokens) for tokens in encoded]

    def _with_one_bos(self, tokens: list[int]) -> list[int]:
        bos = self.tokenizer.bos_token_id
        tokens = [bos, *tokens] if self.add_bos else tokens
        while tokens[:2] == [bos, bos]:
            tokens = tokens[1:]
        return tokens


def read_system_prompt(settings: DataSettings) -> str | None:
    file = settings.system_prompt_override_file
    return _read_text(file, "system_prompt_override_file", "Give a text file's path.").strip() if file else None


def with_system_prompt(turns: list[dict[str, str]], text: str | None) -> list[dict[str, str]]:
    return (
        turns
        if text is None
        else [{"role": "system", "content": text}, *(turn for turn in turns if turn["role"] != "system")]
    )


def _read_text(path: str, setting_name: str, fix: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{setting_name}: cannot read {path} ({error.strerror}). {fix}") from None
    except UnicodeDecodeError:
        raise InputError(f"{setting_name}: {path} is not UTF-8 text. Save it as UTF-8.") from None
