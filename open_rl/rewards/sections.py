"""The parts of a completion that thinks before it answers."""


def without_thinking(text: str) -> str:
    """Thinking that never ends leaves no answer."""
    if "</think>" in text:
        return text.rpartition("</think>")[2]
    return "" if text.lstrip().startswith("<think>") else text


def tagged_answer(text: str) -> str | None:
    _, opened, rest = text.rpartition("<answer>")
    answer, closed, _ = rest.partition("</answer>")
    return answer.strip() if opened and closed else None
