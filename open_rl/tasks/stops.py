"""Decides where a sample ends, and which of its tokens a reward does not read."""

from transformers import PreTrainedTokenizerBase

from open_rl.data.chat import PromptEncoder
from open_rl.tasks.settings import RolloutSettings
from open_rl.types import Sampling


def make_sampling(settings: RolloutSettings, model_stop_ids: tuple[int, ...], encoder: PromptEncoder) -> Sampling:
    """Returns a task's `Sampling`. A sample ends at the model's stop ids, and where the template ends its turn."""
    tokenizer = encoder.tokenizer
    stop_ids = set(model_stop_ids)
    marker = encoder.end_of_turn
    if marker and (marker_id := tokenizer.get_vocab().get(marker)) is not None:
        stop_ids.add(marker_id)
        marker = None
    return Sampling(
        max_tokens=settings.response_length,
        temperature=settings.temperature,
        top_p=settings.vllm_top_p,
        top_k=max(0, settings.top_k),
        stop_ids=tuple(sorted(stop_ids)),
        stop_strings=(*settings.stop_strings, *([marker] if marker else [])),
        hidden_ids=_special_ids(tokenizer) if settings.skip_special_tokens else _control_ids(tokenizer),
        hidden_ending=marker,
    )


def _special_ids(tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    added = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    return frozenset({*tokenizer.all_special_ids, *added})


def _control_ids(tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """Returns the ids of BOS, EOS and their like. Other special tokens, such as <think>, are part of the text."""
    roles = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")
    return frozenset(getattr(tokenizer, f"{role}_token_id") for role in roles) - {None}
