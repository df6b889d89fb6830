"""Compares a small tree with transformers' plain forward passes, on the very model that was loaded.

A layer that we do not know of, or a change in transformers, raises no error. It only makes log-probs wrong.
"""

import numpy as np
import torch
import transformers

from open_rl.devices.device import upload
from open_rl.errors import InputError, first_line
from open_rl.model.rows import Row
from open_rl.model.wrapped import WrappedModel
from open_rl.types import Datum

_PROMPT_TOKENS = 9
_BRANCH_TOKENS = (5, 14, 11)
# For the mean gap. A missing part has given gaps of 1 to 2.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.25}
_TOLERANCE_WITH_EXPERTS = 0.01  # Rounding may send a token to another of two equally good experts.


@torch.no_grad()
def check_against_transformers(model: WrappedModel, name: str) -> None:
    """Refuses a model whose log-probs on a tree differ from transformers'. Every rank must call this."""
    rng = np.random.default_rng(0)
    prompt = rng.integers(model.vocab_size, size=_PROMPT_TOKENS)
    data = [Datum.of(prompt, rng.integers(model.vocab_size, size=length)) for length in _BRANCH_TOKENS]
    refusal = f"{name} ({model.hf_config.model_type}) cannot be trained with transformers {transformers.__version__}"
    try:
        found = Row(data, model.device).logprobs(model, 1.0)
        expected = torch.cat([_plain_logprobs(model, datum) for datum in data])
    except InputError as error:
        raise InputError(f"{refusal}: {error}.") from None
    except (AttributeError, TypeError, KeyError) as error:
        raise InputError(f"{refusal}: its layers cannot read a prefix tree ({first_line(error)}).") from error
    model.reshard_all()

    gap = (found - expected).abs().mean().item()
    if not gap <= max(_TOLERANCES[model.compute_dtype], _TOLERANCE_WITH_EXPERTS if model.expert_load else 0):
        raise InputError(
            f"{refusal}: on a prefix tree, its log-probs differ from those of plain forward passes by {gap:.2g} on "
            "average. It has a part that is not supported, so use a model of a tested family."
        )


def _plain_logprobs(model: WrappedModel, datum: Datum) -> torch.Tensor:
    tokens, positions, targets = (
        upload(each, model.device).long() for each in (datum.tokens, datum.positions, datum.targets)
    )
    return model.plain_logits(tokens)[positions].float().log_softmax(-1).gather(1, targets[:, None])[:, 0]
