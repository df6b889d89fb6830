"""Turns messages into a prompt's token ids."""

from pathlib import Path

from transformers import PreTrainedTokenizerBase

from open_rl.data.settings import DataSettings
from open_rl.errors import InputError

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

    def __init__(self, tokenizer: PreTrainedTokenizerBase, settings: DataSettings) -> None:
        if name := settings.chat_template_name:
            fix = f"Give a Jinja file's path, or one of {', '.join(TEMPLATES)}."
            tokenizer.chat_template = TEMPLATES.get(name) or _read_text(name, "chat_template_name", fix)
        self.tokenizer = tokenizer
        self.template = tokenizer.get_chat_template() if tokenizer.chat_template else TEMPLATES["plain"]
        self.system_prompt = None
        if file := settings.system_prompt_override_file:
            self.system_prompt = _read_text(file, "system_prompt_override_file", "Give a text file's path.").strip()
        if settings.add_bos and tokenizer.bos_token_id is None:
            raise InputError("add_bos is on, but the tokenizer has no BOS token. Turn add_bos off.")
        # Plain text starts as the tokenizer would start it; a chat template writes its own BOS.
        starts_with_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        self.add_bos = settings.add_bos or (self.template == TEMPLATES["plain"] and starts_with_bos)

    def encode(self, conversations: list[list[dict[str, str]]]) -> list[list[int]]:
        if self.system_prompt is not None:
            system = {"role": "system", "content": self.system_prompt}
            conversations = [[system, *(turn for turn in turns if turn["role"] != "system")] for turns in conversations]
        try:
            texts = self.tokenizer.apply_chat_template(
                conversations, chat_template=self.template, add_generation_prompt=True, tokenize=False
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


def _read_text(path: str, setting_name: str, fix: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{setting_name}: cannot read {path} ({error.strerror}). {fix}") from None
    except UnicodeDecodeError:
        raise InputError(f"{setting_name}: {path} is not UTF-8 text. Save it as UTF-8.") from None
