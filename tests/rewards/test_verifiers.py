import pytest

from benchmarks import verifiers as published
from open_rl.rewards import ifeval
from open_rl.rewards.verifiers import VERIFIERS, verifier_name
from tests.support import real_data

NEAR_MISSES = [
    *[("2m", "2"), ("2", "2m"), ("2ab", "2"), ("3 h", "3t"), (r"5\text{ or 6}", "5"), (r"5\text{ million}", "5")],
    *[("east", "seat"), ("x>2^{-98}", "x>2^{-99}"), ("(0,2^{-98}]", "(0,2^{-99}]"), ("0", "x+y=0"), ("3=4", "4")],
    *[("2 3", "5"), ("2 3", "23"), ("4:30", "2:15"), ("1,1,2", "1,2,2")],
]
CASES = [
    ("gsm8k", "So $1,200.00.", "1200", 1),
    ("gsm8k", "3", "-3", 0),
    ("gsm8k", "It is -3.", "3", 0),
    ("gsm8k", "8-3", "3", 1),
    ("gsm8k", "4 at first, then 5", "4", 0),
    ("gsm8k", "0.00001", "1e-05", 1),
    ("gsm8k", "no idea", "0", 0),
    ("math", r"\boxed{3}", "-3", 0),
    ("math", r"\boxed{\frac{1}{2^{98}}}", r"\frac{1}{2^{99}}", 0),
    ("math", r"\boxed{2^{-99}}", r"\frac{1}{2^{99}}", 1),
    ("math", r"\boxed{(1, 2^{-98})}", r"(1, 2^{-99})", 0),
    ("math", r"\boxed{0.0000002}", "0.0000001", 0),
    ("math", "3x + 4y + 14=0", "3*x-1*y+13=0", 0),
    ("math", "The line is 3x + 4y + 14=0", "3*x-1*y+13=0", 0),
    ("math", "The line is 3x + 4y + 14=0", "0", 0),
    ("math", r"\boxed{3x - y + 13 = 0}", "3*x-1*y+13=0", 1),
    ("math", r"First \boxed{1}, no: \boxed{0.5}", r"\frac12", 1),
    ("math", r"\boxed{2} or \boxed{3}", "2", 0),
    ("math", r"\boxed{2} and then \boxed{2", "2", 0),
    ("math", r"\boxed{x = 5}", "5", 1),
    ("math", r"\boxed{(x+1)^2}", "x^2+2x+1", 1),
    ("math", r"\boxed{0.333333}", r"\frac{1}{3}", 1),
    ("math", r"\boxed{2, 1}", "1,2", 1),
    ("math", r"\boxed{(2, 1)}", "(1,2)", 0),
    ("math", r"\boxed{52_9}", "52_8", 0),
    ("math", r"\boxed{10080}", r"10,\!080", 1),
    ("math", r"We get $2\sqrt{2}$ here.", r"\sqrt{8}", 1),
    ("math", "She has 12 apples.", "12", 1),
    ("math", r"<think>\boxed{4}", "4", 0),
    *(("math", rf"\boxed{{{answer}}}", truth, 0) for answer, truth in NEAR_MISSES),
    ("math", "The answer is 18 dollars.", "18", 1),
    ("math", "The answer is $5$, since it is prime.", "5", 1),
    ("math", "The answer is $5$ or $6$.", "5", 0),
    ("math", "The final answer is:\n$$\n5\n$$", "5", 1),
    ("math", "<answer>The answer is 5</answer>", "5", 1),
    ("math", "#### Step 1\nSo we get $5$.", "5", 1),
    ("math", "The answer isn't obvious. We get 5.", "5", 1),
    ("math", r"\boxed{0.00001}", "1e-05", 1),
    ("math", r"\boxed{15 \text{ cm}^2}", "15", 1),
    ("math", r"\boxed{East}", r"\text{east}", 1),
    ("math", r"\boxed{C}", r"\text{(C)}", 1),
    ("math", r"\boxed{30}", r"30^\circ", 1),
    ("math", r"\boxed{(2, \infty)}", r"\left(2,\infty\right)", 1),
    ("math", r"\boxed{2 + 2 = 4}", "4", 1),
    ("gsm8k", r"\boxed{\frac{1}{2}}", "2", 0),
    ("gsm8k", "\N{EN DASH}5", "5", 0),
    ("gsm8k", "18", "$18 dollars", 1),
    ("string_matcher", "A, C", "C", 0),
    ("string_matcher", "x < 5", "x > 5", 0),
    ("string_matcher", ".5", "5", 0),
    ("string_matcher", "दिन", "दान", 0),
    ("string_matcher", "A U.S. bill of 1,000!", "us bill of 1000", 1),
    ("ifeval", "a, b <answer>c</answer>", "[{'instruction_id': ['punctuation:no_comma'], 'kwargs': [None]}]", 0),
    ("strict_math", "She has 12 apples.", "12", 0),
    ("strict_math", r"Final Answer: The final answer is $\frac{1}{2}$. I hope it is correct.", "0.5", 1),
    ("strict_math", "Work.\nAnswer: 34", "34", 1),
    ("string_matcher", "hm</think><answer>The Eiffel  Tower.</answer>", "eiffel tower", 1),
    ("string_matcher", "3", "-3", 0),
    ("string_matcher", "the", "A", 0),
    ("string_matcher", "", "A", 0),
    ("string_f1", "big red dog", "red cat", 0.4),
    ("format", "<think>a</think>\n<answer>b</answer>", "", 1),
    ("format", "a</think><answer>b</answer><answer>c</answer>", "", 0),
    ("format", "<answer>b</answer>", "", 0),
]
# For each kind of instruction: its arguments, a response that follows it, and one that does not.
INSTRUCTIONS = {
    "keywords:existence": ({"keywords": ["cat", "c++"]}, "A Cat in C++", "A cat in c"),
    "keywords:frequency": ({"keyword": "cat", "relation": "less than", "frequency": 2}, "cat", "cat Cat"),
    "keywords:forbidden_words": ({"forbidden_words": ["cat"]}, "cats", "a Cat."),
    "keywords:letter_frequency": ({"letter": "#", "let_relation": "at least", "let_frequency": 2}, "#a #b", "#a"),
    "language:response_language": (
        {"language": "de"},
        "Das ist ein schöner Tag und ich freue mich.",
        "What a fine day it is.",
    ),
    "length_constraints:number_sentences": (
        {"relation": "less than", "num_sentences": 3},
        "Dr. No left. Why?",
        "Go. Now! Why?",
    ),
    "length_constraints:number_paragraphs": ({"num_paragraphs": 2}, "a\n***\nb", "a\n***\n***\nb"),
    "length_constraints:number_words": ({"relation": "at least", "num_words": 3}, "a b c", "a b"),
    "length_constraints:nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "so"},
        "a\n\nSo, b",
        "so\n\nb",
    ),
    "detectable_content:number_placeholders": ({"num_placeholders": 2}, "[a] [b]", "[a] b]"),
    "detectable_content:postscript": ({"postscript_marker": "P.S."}, "Bye\np. s. hi", "Bye, pusa"),
    "detectable_format:number_bullet_lists": ({"num_bullets": 2}, "* a\n- b\n**c**", "* a"),
    "detectable_format:constrained_response": ({}, "My answer is no.", "No."),
    "detectable_format:number_highlighted_sections": ({"num_highlights": 2}, "*a* **b**", "*a* * *"),
    "detectable_format:multiple_sections": (
        {"section_spliter": "Part", "num_sections": 2},
        "Part 1 a Part 2 b",
        "Part 1 Part b",
    ),
    "detectable_format:json_format": ({}, '```json\n{"a": 1}\n```', "{a: 1}"),
    "detectable_format:title": ({}, "<<T>> a", "<< >> a"),
    "combination:two_responses": ({}, "a\n******\nb", "a\n******\na"),
    "combination:repeat_prompt": ({"prompt_to_repeat": "Say hi"}, "say hi. Hi", "Hi. Say hi"),
    "startend:end_checker": ({"end_phrase": "Bye."}, "ok. bye.", "Bye. ok"),
    "startend:quotation": ({}, '"a\nb"', '"a" b'),
    "change_case:capital_word_frequency": (
        {"capital_relation": "at least", "capital_frequency": 2},
        "BIG DOG",
        "BIG Dog",
    ),
    "change_case:english_capital": ({}, "THIS IS WHAT THEY WERE THINKING OF.", "This is what they were thinking of."),
    "change_case:english_lowercase": (
        {},
        "this is what they were thinking of.",
        "das ist ein schöner tag und ich freue mich.",
    ),
    "punctuation:no_comma": ({}, "a b", "a, b"),
}


@pytest.mark.parametrize(("name", "completion", "truth", "expected"), CASES)
def test_verdicts(name, completion, truth, expected):
    assert VERIFIERS[name](completion, truth) == expected


@pytest.mark.parametrize("truth", ["1/2", "0,5", "Paris", "5 million", "2x", r"2\pi"])
def test_gsm8k_refuses_an_answer_that_it_would_misread(truth):
    with pytest.raises(ValueError, match="one plain number"):
        VERIFIERS["gsm8k"]("2", truth)


@pytest.mark.parametrize("kind", ifeval.CHECKS)
def test_each_instruction(kind):
    arguments, good, bad = INSTRUCTIONS[kind]
    truth = repr([{"instruction_id": [kind], "kwargs": [arguments or None]}])
    assert [VERIFIERS["ifeval"](response, truth) for response in (good, bad, " ")] == [1, 0, 0]


def test_ifeval_gives_the_share_followed_and_reads_json_text():
    truth = (
        """['{"instruction_id": ["punctuation:no_comma", "detectable_format:title"], "kwargs": [null, {"x": null}]}']"""
    )
    assert len(ifeval.CHECKS) == 25 and VERIFIERS["ifeval"]("no title", truth) == 0.5


@pytest.mark.parametrize("name", ["math", "strict_math", "gsm8k"])
def test_model_output_is_never_run(tmp_path, name):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    assert [VERIFIERS[name](text, "77777") for text in (code, rf"\boxed{{{code}}}", rf"$\text{{{code}}}$")] == [0, 0, 0]
    assert not (tmp_path / "ran").exists()


def test_verls_data_sources():
    assert [verifier_name(name) for name in ("openai/gsm8k", "lighteval/MATH", "aime2024")] == ["gsm8k", "math", "math"]


def test_gsm8k_agrees_with_the_published_labels():
    disagreements, total = published.gsm8k(real_data("gsm8k_model_solutions.jsonl"))
    assert len(disagreements) <= 0.005 * total


def test_math_accepts_solutions_with_their_own_answer_and_not_with_others():
    own, others = published.math(real_data("math500_first_half.jsonl"), shifts=2)
    assert own >= 0.99 and others < 0.01


def test_ifeval_is_near_the_papers_figure():
    assert published.ifeval(
        real_data("ifeval_prompts.jsonl"), real_data("ifeval_gpt4_responses.jsonl")
    ) == pytest.approx(0.7689, abs=0.015)
