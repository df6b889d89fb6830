"""Reads `vllm_extra_args` into the words of a command line."""

import json
import shlex

from open_rl.errors import InputError

# vLLM takes the last of two values, so these would silently replace what the run relies on.
_NEEDED = "Training needs the value that the run gives it. Remove it."
_NOT_SYNCED = "The weight sync does not cover it. Raise vllm_num_engines or vllm_tensor_parallel_size instead."
_OURS = {
    **dict.fromkeys(["--host", "--port", "--uds", "--api-key", "--middleware", "--model", "--load-format"], _NEEDED),
    **dict.fromkeys(["--logprobs-mode", "--generation-config", "--override-generation-config"], _NEEDED),
    **dict.fromkeys(["--worker-extension-cls", "--weight-transfer-config", "--scheduler-cls"], _NEEDED),
    **dict.fromkeys(["--tensor-parallel-size", "-tp"], "Set vllm_tensor_parallel_size instead."),
    **dict.fromkeys(["--data-parallel-size", "-dp", "--pipeline-parallel-size", "-pp"], _NOT_SYNCED),
    "--max-model-len": "It follows from max_prompt_token_length and response_length. Set those instead.",
    "--dtype": "Set sampler_dtype instead.",
}


def extra_words(entries: list[str]) -> list[str]:
    """Splits each entry that begins with a flag as a shell would. Any other is a value, and stays whole."""
    words = []
    for entry in entries:
        if not entry.startswith("-") or _is_json(entry.partition("=")[2]):
            words.append(entry)
            continue
        try:
            words += shlex.split(entry)
        except ValueError as error:
            raise InputError(f"vllm_extra_args cannot be split into words ({error}). Mend its quotes.") from None
    if words and not words[0].startswith("-"):
        raise InputError(f"vllm_extra_args begins with {words[0]}. Give vLLM's flags, such as --max-num-seqs=256.")
    for word in words:
        flag = word.partition("=")[0].partition(".")[0].replace("_", "-")
        for ours, reason in _OURS.items():
            is_short_for_it = flag.startswith("--") and ours.startswith(flag)  # vLLM's parser takes abbreviations.
            if flag == ours or is_short_for_it:
                raise InputError(f"vllm_extra_args cannot hold {ours}. {reason}")
    return words


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | list)
    except ValueError:
        return False
