"""OpenAI's chat completions."""

import json
from collections.abc import Iterator

from open_rl.environments.endpoint.dialect import Conversations, Dialect, Fields
from open_rl.environments.endpoint.reply import Reply
from open_rl.environments.endpoint.request import ChatRequest


def _as_chat_fields(fields: Fields, earlier: Conversations) -> Fields:
    return fields


def _whole(reply: Reply, request: ChatRequest) -> Fields:
    reason = "tool_calls" if reply.calls else "stop"
    if reply.is_cut_off:  # Even after a whole call, it may have had more to say.
        reason = "length"
    return {
        "id": f"chatcmpl-{reply.id}",
        "object": "chat.completion",
        "created": 0,
        "model": request.model,
        "choices": [{"index": 0, "message": reply.as_chat_message(), "finish_reason": reason, "logprobs": None}],
        "usage": {
            "prompt_tokens": reply.usage.prompt_tokens,
            "completion_tokens": reply.usage.reply_tokens,
            "total_tokens": reply.usage.total_tokens,
            "completion_tokens_details": {"reasoning_tokens": reply.usage.thinking_tokens},
        },
    }


def _streamed(reply: Reply, request: ChatRequest) -> Iterator[bytes]:
    whole = _whole(reply, request)
    (choice,) = whole["choices"]
    delta = choice["message"]
    if "tool_calls" in delta:
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(delta["tool_calls"])]
    common = {"object": "chat.completion.chunk", **{name: whole[name] for name in ("id", "created", "model")}}
    chunks = [
        {**common, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        {**common, "choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
    ]
    if (request.stream_options or {}).get("include_usage"):
        chunks.append({**common, "choices": [], "usage": whole["usage"]})
    for chunk in chunks:
        yield f"data: {json.dumps(chunk)}\n\n".encode()
    yield b"data: [DONE]\n\n"


def _error(status: int, message: str, code: str | None) -> Fields:
    return {"error": {"message": message, "type": "invalid_request_error", "code": code}}


CHAT_COMPLETIONS = Dialect(_as_chat_fields, _whole, _streamed, _error)
