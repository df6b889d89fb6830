"""Rewards that a tiny model can learn. Runs name them by path, so this imports nothing."""


def digits(completions, **_):
    return [sum(character.isdigit() for character in text) / max(len(text), 1) for text in completions]


def varied(completion_ids, **_):
    """Differs within nearly every group."""
    return [sum(ids) % 17 / 16 for ids in completion_ids]


def by_level(completion_ids, level, **_):
    return [
        {"easy": 1, "hard": 0, "middling": ids[0] % 2}[kind] for ids, kind in zip(completion_ids, level, strict=True)
    ]
