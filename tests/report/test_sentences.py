"""The sentences that the page opens with, for evals whose numbers are chosen."""

import json
import random
import re
import shutil

import pytest

from open_rl.analysis.pairing import pair
from open_rl.analysis.stored_samples import StoredSample
from open_rl.report import evals as evals_module
from open_rl.report.breakdown import break_down
from open_rl.report.content import page_content
from open_rl.report.phrases import NUMBER, Phrase, changed_phrases
from tests.report.made_up import answer, summary_of, write_run
from tests.support import ROOT, rows_of

RIGHT = {"correct": 1}
WRONG = {"correct": 0}
CUT = {"correct": 0, "cut": True, "tokens": 24}
MALFORMED = {"correct": 0, "malformed": True}


@pytest.fixture
def said(tmp_path):
    """Takes (how many prompts, their answer before, their answer after), for each kind of prompt."""

    def sentences(*kinds, **options):
        pairs = [(before, after) for count, before, after in kinds for _ in range(count)]
        evals = {
            step: [answer(row, **sides[side]) for row, sides in enumerate(pairs)] for side, step in enumerate((0, 20))
        }
        return summary_of(write_run(tmp_path, evals=evals, **options))["sentences"]

    return sentences


def test_a_gain_from_ending_in_time_is_called_that(said):
    assert said((40, CUT, RIGHT), (10, WRONG, RIGHT), (20, RIGHT, RIGHT), (30, CUT, WRONG)) == [
        # With no prompt lost, this is Wilson's interval for 50 of 100.
        "On 100 held-out prompts, the share of right answers rose from 20.0% at step 0 to 70.0% at step 20 "
        "(+50.0 points; 95% interval +40.4 to +59.6).",
        "Most of the gain comes from answering more briefly: of its 50.0 points, 40.0 are from answers that were cut "
        "off at the length limit before, and 10.0 from answers that were wrong in other ways before.",
        "Answers became shorter, from 19.8 to 10.0 tokens on average; 70.0% were cut off before, and 0.0% are now.",
        "No phrase was found to have become clearly more or less common.",
    ]


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        (
            [(50, WRONG, RIGHT)],
            "On balance, none of the gain comes from answers that were cut off or malformed before.",
        ),
        (
            [(30, MALFORMED, RIGHT), (20, WRONG, RIGHT)],
            "Most of the gain comes from the form of the answers: of its 50.0 points, 30.0 are from answers that were "
            "malformed before, and 20.0 from answers that were wrong in other ways before.",
        ),
        (
            [(25, CUT, RIGHT), (25, WRONG, RIGHT)],
            "Of the gain's 50.0 points, 25.0 are from answers that were cut off at the length limit before, and 25.0 "
            "from answers that were wrong in other ways before.",
        ),
        (
            [(45, CUT, RIGHT), (5, RIGHT, WRONG)],
            "Most of the gain comes from answering more briefly: of its 40.0 points, 45.0 are from answers that were "
            "cut off at the length limit before, less 5.0 for answers that are wrong in other ways now.",
        ),
        (
            [(50, RIGHT, CUT)],
            "Most of the loss comes from answers being cut off: of its 50.0 points, 50.0 are from answers that are cut "
            "off at the length limit now.",
        ),
    ],
)
def test_the_change_is_split_by_what_the_wrong_answers_were_like(said, kinds, expected):
    assert said(*kinds, (50, WRONG, WRONG))[1] == expected


def test_a_loss_is_called_a_loss_and_chance_is_not_explained(said):
    loss = said((30, RIGHT, WRONG), (70, RIGHT, RIGHT))[0]
    assert "fell from 100.0% at step 0 to 70.0% at step 20 (-30.0 points; 95% interval -39.6 to -21.9)" in loss
    headline, *rest = said((11, CUT, RIGHT), (9, RIGHT, CUT), (80, WRONG, WRONG))
    assert "did not clearly change: it was 9.0% at step 0 and 11.0% at step 20 (+2.0 points" in headline
    assert not re.search("gain|loss|became", " ".join(rest))


def test_a_longer_limit_is_not_taken_for_brevity(said):
    before = CUT | {"sampling": {"max_tokens": 24}}
    after = RIGHT | {"sampling": {"max_tokens": 48}}
    _, sampling, cause, *_ = said((50, before, after))
    assert "sampled differently (`response_length` went from 24 to 48)" in sampling and "briefly" not in cause


def test_an_edited_reward_is_named(said):
    changes = [(10, "reward_fn", "a", "b"), (10, "learning_rate", "1", "2"), (20, "verifier", "a", "b")]
    assert said((50, WRONG, RIGHT), changes=changes)[1].startswith("`reward_fn` changed between the two evals")


def test_a_gamed_reward_does_not_look_like_a_success(said):
    headline, beside, *_ = said((40, WRONG, WRONG | {"reward": 2.0}), (10, RIGHT, RIGHT | {"reward": 3.0}))
    assert "right answers did not clearly change: it was 20.0% at step 0 and 20.0%" in headline
    assert beside.startswith("The mean reward rose from 0.200 to 2.200") and "without a clear gain" in beside


def test_without_a_verifier_nothing_is_called_right(said):
    unjudged = {"has_verdict": False}
    sentences = said((50, WRONG | unjudged | {"reward": 0.25}, RIGHT | unjudged | {"reward": 1.5}))
    assert sentences[0].startswith("On 50 held-out prompts, the mean reward rose from 0.250 at step 0 to 1.500 at")
    assert sentences[1].startswith("No verifier") and "right answers" not in " ".join(sentences)


def test_a_function_that_passes_or_fails_gets_its_gain_explained(said):
    def scored(kind, mark):
        return kind | {"has_verdict": False, "reward": mark + 0.5, "rewards": {"bonus": 0.5, "check": mark}}

    sentences = said((50, scored(CUT, 0), scored(RIGHT, 1)), (50, scored(WRONG, 0.1), scored(WRONG, 0.1)))
    assert sentences[2] == (
        "If the top score of `check` means that an answer is right, the share of right answers rose from 0.0% to "
        "50.0% (+50.0 points; 95% interval +40.4 to +59.6)."
    )
    assert sentences[3].startswith("Most of the gain comes from answering more briefly")


def test_each_task_has_its_own_measure_and_a_loss_shows_within_a_gain(tmp_path):
    def lines(is_after):
        sums = [answer(row, is_after, task="sums") for row in range(60)]
        code = [answer(row, not is_after, task="code") for row in range(60, 80)]
        chat = [answer(row, 0, task="chat", has_verdict=False, reward=0.5) for row in range(80, 100)]
        return sums + code + chat

    summary = summary_of(write_run(tmp_path, evals={0: lines(False), 5: lines(True)}))
    assert summary["sentences"][0].startswith(
        "On the 80 held-out prompts with a right answer to check, the share of right answers rose from 25.0% at"
    )
    findings = "the reward did not clearly change for chat; correctness fell for code; correctness rose for sums"
    assert f"By task, {findings}." in summary["sentences"]
    table = [(part["name"], part["prompts"], part["before"], part["after"]) for part in summary["parts"]]
    assert table == [("chat", 20, "0.500", "0.500"), ("code", 20, "100.0%", "0.0%"), ("sums", 60, "0.0%", "100.0%")]
    assert summary["outcomes"] == {"better": 60, "worse": 20, "same": 20}


def test_pass_at_k_stands_beside_pass_at_1(tmp_path):
    """The model gets surer of what it could already do."""
    evals = {
        step: [answer(row, row < 30 and sample < right) for row in range(50) for sample in range(4)]
        for step, right in ((0, 1), (9, 4))
    }
    metrics = [{"step": step, "eval/pass_at_1": 0, "eval/pass_at_2": 0, "eval/pass_at_4": 0} for step in evals]
    assert summary_of(write_run(tmp_path, metrics, evals))["sentences"][2].startswith(
        "While pass@1 went from 15.0% to 60.0%, pass@4, the share of prompts with a right answer in 4 tries, did not "
        "clearly change, from 60.0% to 60.0%"
    )


def test_each_role_has_its_own_change_and_tools_results_are_no_phrases(said):
    def game(won, result):
        turns = [{"role": "assistant", "content": "e4", "sampled": "e4"}, {"role": "tool", "content": result}]
        fields = {"text": f"e4\n{result}", "conversation": turns, "roles": {"a": won, "b": -won, "judge": None}}
        return WRONG | {"has_verdict": False, **fields}

    first, second, *rest = said((50, game(-1, "You have lost"), game(1, "Well played")))
    assert "the mean reward of the role a rose from -1.000 at step 0 to 1.000 at step 20" in first
    assert second.startswith("The mean reward of the role b fell from 1.000 to -1.000")
    assert rest[-1].startswith("No phrase") and "judge" not in " ".join(rest)


@pytest.mark.parametrize(
    ("evals", "expected"),
    [
        ({7: range(4)}, ["At step 7, 25.0% of the answers to 4 held-out prompts are right.", "There is no earlier"]),
        ({0: range(1)}, ["At step 0, 100.0% of the answers to 1 held-out prompt are", "That is the starting model"]),
        ({0: range(4), 7: range(4, 8)}, ["At step 7, 0.0% of the", "The first eval, at step 0, scored none of these"]),
    ],
)
def test_an_eval_with_nothing_to_compare_claims_no_change(tmp_path, evals, expected):
    lines = {step: [answer(row, row == 0) for row in rows] for step, rows in evals.items()}
    sentences = summary_of(write_run(tmp_path, evals=lines))["sentences"]
    assert [sentence[: len(start)] for sentence, start in zip(sentences, expected, strict=False)] == expected


def test_without_an_eval_training_is_described_and_no_gain_is_claimed(tmp_path):
    metrics = [{"step": step, "scores": step / 10, "val/sequence_lengths": 20 - step} for step in range(1, 9)]
    first, second = summary_of(write_run(tmp_path, metrics))["sentences"]
    assert first.startswith("This run has no eval")
    assert second == (
        "In training, from the first 2 steps to the last 2, the mean reward went from 0.150 to 0.750 and an answer's "
        "mean length went from 18.5 to 12.5 tokens."
    )
    waiting = write_run(tmp_path, dataset_mixer_eval_list=["eval.jsonl"])
    assert summary_of(waiting)["sentences"][0].startswith("No eval has been run so far")


def test_a_run_on_demonstrations_is_told_by_its_loss(tmp_path):
    metrics = [{"step": step, "eval/loss": loss} for step, loss in {0: 2.0, 5: 1.25, 10: 1.5}.items()]
    assert summary_of(write_run(tmp_path, metrics))["sentences"] == [
        "From step 0 to step 10, the eval's loss went from 2.000 to 1.500.",
        "It was lowest at step 5, with 1.25.",
    ]


def test_what_is_left_out_is_said(tmp_path):
    before = [answer(0, 0), answer(1, 0), answer(2, 0, reward=None), answer(3, 0)]
    after = [answer(0, 1), answer(1, 0), answer(2, 1), answer(0, 1) | {"row": 9}]
    summary = summary_of(write_run(tmp_path, evals={0: before, 1: after}, hold_out_eval=False))
    assert summary["sentences"][0].startswith("On 2 eval prompts")
    assert summary["notes"] == [
        "Left out: 1 prompt that only one of the two evals has.",
        "Left out: 1 unscored sample.",
        "Rows that repeat a prompt count as one prompt here, and apart in the curves.",
    ]


def test_an_eval_that_is_unscored_or_damaged_says_so(tmp_path):
    write_run(tmp_path, evals={0: [answer(0, 1)], 3: [answer(0, 0, reward=None)]})
    assert summary_of(tmp_path)["sentences"][0].startswith("No sample of the eval at step 3 has a reward")
    (tmp_path / "evals" / "step3.jsonl").write_text("{\n")
    assert "step3.jsonl, line 1 is damaged" in summary_of(tmp_path)["sentences"][0]


@pytest.mark.parametrize("stored", ["format_1/run", "stored/fixtures/0.2.0/episodes.tar.xz"])
def test_a_folder_of_an_earlier_release_is_described(tmp_path, stored):
    if stored.endswith("xz"):
        shutil.unpack_archive(ROOT / "tests" / stored, tmp_path, filter="data")
        (tmp_path / "run" / "train.log").write_text("2026-01-01 WARNING open_rl.callbacks.health: Every reward is 0.\n")
    else:
        shutil.copytree(ROOT / "tests" / stored, tmp_path / "run")
    (run,) = page_content([tmp_path / "run"])["runs"]
    if stored.endswith("xz"):
        assert run["warnings"] == [{"step": None, "text": "Every reward is 0."}]
        assert all(sample["conversation"] for group in run["groups"] for sample in group["samples"]) and run["groups"]
    else:
        before, after = ([row["reward"] for row in rows_of(tmp_path / f"run/evals/step{n}.jsonl")] for n in (0, 2))
        expected = f"it was {sum(before) / 3:.3f} at step 0 and {sum(after) / 3:.3f} at step 2"
        assert run["summary"]["sentences"][0].startswith(
            f"On 3 eval prompts, the mean reward did not clearly change: {expected}"
        )


def test_evals_are_read_again_only_when_one_has_changed(tmp_path, monkeypatch):
    reads = []
    read_eval = evals_module.read_eval
    monkeypatch.setattr(evals_module, "read_eval", lambda path: reads.append(path.name) or read_eval(path))
    write_run(tmp_path, evals={step: [answer(0, 0)] for step in range(5)})
    assert summary_of(tmp_path) == summary_of(tmp_path) and sorted(reads) == ["step0.jsonl", "step4.jsonl"]
    (tmp_path / "evals" / "step4.jsonl").write_text(json.dumps(answer(0, 1)) + "\n")
    assert "100.0% at step 4" in summary_of(tmp_path)["sentences"][0]


def test_answers_that_are_cut_off_by_chance_explain_nothing():
    """Half of all samples are cut off, before and after. The real gain is in those that end."""
    draw = random.Random(0).random

    def sampled(right):
        lines = [answer(row, not cut and draw() < right, cut=cut) for row in range(2000) for cut in [draw() < 0.5]]
        return [StoredSample.of(line) for line in lines]

    pairing = pair([sampled(0.8)], [sampled(0.8)])
    parts = break_down(pairing.prompts)
    assert abs(parts.cut_off) < 0.03  # Counting only gains would give 0.2.
    assert sum(parts) == pytest.approx(pairing.difference().difference)


def test_phrases_are_whole_words_with_their_shares_of_all_answers():
    before = [f"To add {n} we need to think" if n % 4 else "addition, we needed" for n in range(1000)]
    after = [f"{n} + {n} = {2 * n}" if n % 2 else "答案是七" for n in range(1000)]
    risen, fallen = changed_phrases(before, after, prompts=1000)
    assert set(risen) == {Phrase(f"{NUMBER} + {NUMBER} = {NUMBER}", 0, 0.5), Phrase("答案是七", 0, 0.5)}
    assert "we need" in fallen[0].text and fallen[0][1:] == (0.75, 0)


def test_a_number_that_every_answer_gives_is_named():
    risen, _ = changed_phrases([str(n) for n in range(100, 200)], ["42"] * 100, prompts=100)
    assert risen == [Phrase("42", 0, 1)]


def test_chance_alone_finds_no_phrase():
    generator = random.Random(0)
    words = [f"w{n}x" for n in range(30)]
    for prompts in (3, 10, 30, 100) * 5:
        before, after = ([" ".join(generator.choices(words, k=20)) for _ in range(prompts)] for _ in range(2))
        assert changed_phrases(before, after, prompts) == ([], [])
