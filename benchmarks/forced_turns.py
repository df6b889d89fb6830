"""The episodes of `benchmarks.against_trl`: one tool, and calls that are forced, since the model cannot write them.

Both trainers sample every token of a turn. The turn's end is then overwritten with the call, and its text is parsed.
"""

from trl.chat_template_utils import qwen2_5_chat_template as TEMPLATE

TURNS, TURN_TOKENS, HEADER_TOKENS = 4, 32, 600
_CALL = '\n<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
_RULE = " Look before you answer, and say what you saw."


def look() -> str:
    """Looks around the room.

    Returns:
        What can be seen.
    """
    return "There is a table with seven apples on it."


def save_tokenizer(model, folder):
    """Saves the model's tokenizer with a template that TRL can parse, and returns it."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model, chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    return tokenizer


def with_header(conversations, tokenizer):
    """Adds a system message that, with the tool's schema, has `HEADER_TOKENS` tokens."""
    system = [{"role": "system", "content": "You are careful."}]
    while len(tokenizer.apply_chat_template(system, tools=[look], return_dict=False)) < HEADER_TOKENS:
        system[0]["content"] += _RULE
    return [system + messages for messages in conversations]


def forced(prompt, sampled, tokenizer):
    """Returns the sampled turn, ending in a call unless it is the episode's last."""
    is_last = tokenizer.decode(prompt).count("<tool_response>") == TURNS - 1
    ending = [*([] if is_last else tokenizer.encode(_CALL)), tokenizer.eos_token_id]
    dot = tokenizer.convert_tokens_to_ids(".")
    # A tag of the model's own would spoil the call.
    own = [dot if "<" in tokenizer.decode([token]) else token for token in sampled]
    return own[: max(0, len(own) - len(ending))] + ending
