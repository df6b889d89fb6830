"""Where the judge is: at `llm_judge_url`, or where the environment says for a name in LiteLLM's style."""

import os
from typing import NamedTuple
from urllib.parse import urlsplit

from open_rl.errors import InputError
from open_rl.processes.network import is_loopback
from open_rl.secrecy import REFERENCE

# The path of each provider's OpenAI-compatible routes, under its base address.
_PROVIDERS = {"hosted_vllm": "", "openai": "", "azure": "/openai/v1"}


class JudgeAddress(NamedTuple):
    model: str
    url: str
    key_variable: str | None


def provider_of(model: str) -> str | None:
    provider, _, name = model.partition("/")
    return provider if name and provider in _PROVIDERS else None


def find_judge(model: str, url: str | None, key_variable: str | None) -> JudgeAddress:
    """Returns the judge's address. No provider has a default one: samples go only where the user has said."""
    if url:
        is_openais = urlsplit(url)[:2] == ("https", "api.openai.com")
        model = model.removeprefix("openai/") if is_openais else model  # Elsewhere, that may be part of its name.
        return JudgeAddress(model, url, key_variable or ("OPENAI_API_KEY" if is_openais else None))
    provider, _, name = model.partition("/")
    variable = f"{provider.upper()}_API_BASE"
    key_variable = key_variable or f"{provider.upper()}_API_KEY"
    base = os.environ.get(variable, "")
    if provider == "openai":  # OpenAI's own client reads another name than LiteLLM.
        base = base or os.environ.get("OPENAI_BASE_URL", "")
        if not base:
            raise InputError(
                f"The judge {model} has no address, and samples go only where you say. For OpenAI's own service, set "
                "$OPENAI_BASE_URL or $OPENAI_API_BASE to https://api.openai.com/v1. For another, set llm_judge_url."
            )
    check_judge_url(base, f"The judge {model} needs llm_judge_url or ${variable}")
    return JudgeAddress(name, base.rstrip("/") + _PROVIDERS[provider], key_variable)


def is_on_this_machine(url: str) -> bool:
    return is_loopback(urlsplit(url).hostname or "")


def check_judge_url(url: str, demand: str) -> None:
    parts = urlsplit(url)
    if not REFERENCE.search(url) and (parts.scheme not in ("http", "https") or parts.username or parts.query):
        raise InputError(
            f"{demand}, like http://HOST:8000/v1, with no key in it. llm_judge_key_variable names the key's variable."
        )
