"""A text beside a row's question, as in SQuAD and BoolQ. It may be for the model to read, or for a tool to find."""

from open_rl.data.row import Row

PASSAGE_COLUMNS = ("article", "passage", "context")


def unseen_passage(cells: Row, prompt_key: str | None, shown: str) -> str | None:
    """Returns the passage that a `question` does not show. Other prompt columns are taken to be complete."""
    passage = cells.first(*PASSAGE_COLUMNS).value
    if prompt_key == "question" and isinstance(passage, str) and passage.strip() not in shown:
        return passage.strip()
    return None
