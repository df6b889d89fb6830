"""Has the host do, once and before it forks, what each agent's first request would otherwise do in its own memory."""

import contextlib
import importlib
import sys
from typing import Any

_NOWHERE = {"base_url": "http://127.0.0.1/v1", "api_key": "none"}


def warm_up_clients() -> None:
    """These packages import much of themselves, and build their models, on first use. This sends nothing."""
    for name, warm_up in (("openai", _warm_up_openai), ("anthropic", _warm_up_anthropic)):
        if package := sys.modules.get(name):
            # Another version may be laid out differently, and then only memory and time are lost.
            with contextlib.suppress(Exception):
                warm_up(package)
                importlib.import_module("anyio._backends._asyncio")


def _warm_up_openai(openai: Any) -> None:
    with openai.OpenAI(**_NOWHERE) as client:
        _ = client.chat.completions, client.responses
    message = {"role": "assistant", "content": ""}
    openai.types.chat.ChatCompletion.construct(choices=[{"index": 0, "message": message}], usage={})
    openai.types.responses.Response.construct(output=[{"type": "message", "content": []}], usage={})


def _warm_up_anthropic(anthropic: Any) -> None:
    with anthropic.Anthropic(**_NOWHERE) as client:
        _ = client.messages, client.beta.messages
    for message in (anthropic.types.Message, anthropic.types.beta.BetaMessage):
        message.construct(content=[{"type": "text", "text": ""}], usage={})
