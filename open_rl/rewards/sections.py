"""The parts of a completion that thinks before it answers."""


def without_thinking(text: str) -> str:
    """Thinking that never ends leaves no answer."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def with_its_opening(text: str, opens_thinking: bool) -> str:
    """Returns the completion with the <think> that its prompt ended in, so that it shows if that never ends."""
    return f"<think>{text}" if opens_thinking and "</think>" not in text else text


def tagged_answer(text: str) -> str | None:
    _, opened, rest = text.rpartition("<answer>")
    answer, closed, _ = rest.partition("</answer>")
    return answer.strip() if opened and closed else None
