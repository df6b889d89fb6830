"""Rewards that runs name by path."""


def even_or_unscored(completion_ids, **_):
    verdicts = [None if ids[0] % 5 == 0 else sum(ids) % 2 == 0 for ids in completion_ids]
    return [None if right is None else {"score": right / 2, "correct": right} for right in verdicts]


def by_the_rows_chance(completion_ids, chance, **_):
    return [float(ids[0] % 2 < 2 * own) for ids, own in zip(completion_ids, chance, strict=True)]
