"""A large source's ground truths are checked once, and a later start finds out the same from the cache."""

import pytest

from open_rl import InputError
from open_rl.data.holdout import read_parts
from open_rl.data.settings import DataSettings
from open_rl.rewards import checked_truths
from open_rl.rewards.selection import VerifierChoice
from open_rl.rewards.settings import RewardSettings
from tests import tiny


@pytest.fixture
def part(tmp_path, monkeypatch):
    monkeypatch.setattr(checked_truths, "_MANY_ROWS", 10)
    rows = [{"question": f"What is {n}?", "ground_truth": str(n), "dataset": "gsm8k"} for n in range(30)]
    rows[20] |= {"ground_truth": "x + y", "dataset": "mine"}
    path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    return read_parts(DataSettings(dataset_mixer_list=[str(path)]))[0][0]


def test_a_second_start_checks_only_the_rows_that_tell_what_is_used(part, monkeypatch):
    checked, check = [], VerifierChoice.check
    monkeypatch.setattr(VerifierChoice, "check", lambda *arguments: (checked.append(1), check(*arguments)))
    for expected in (30 + 2, 2):
        checked.clear()
        choice = VerifierChoice(RewardSettings(remap_verifier=["mine=math"]))
        checked_truths.check_truths(part, choice)
        assert (len(checked), choice.used, list(choice.unused())) == (expected, {"gsm8k", "math"}, [])


def test_other_settings_or_rows_are_checked_anew_and_a_refusal_is_repeated(part):
    checked_truths.check_truths(part, VerifierChoice(RewardSettings(remap_verifier=["mine=math"])))
    as_numbers = RewardSettings(remap_verifier=["mine=gsm8k"])
    part.kept[20] = False
    checked_truths.check_truths(part, VerifierChoice(as_numbers))
    part.kept[20] = True
    for _ in range(2):
        with pytest.raises(InputError, match="row 21"):
            checked_truths.check_truths(part, VerifierChoice(as_numbers))
