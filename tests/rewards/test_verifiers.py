import json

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
    ("format", "<think>a</think><answer> </answer>", "", 0),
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


@pytest.mark.parametrize("kind", ifeval.paper.CHECKS)
def test_each_instruction(kind):
    arguments, good, bad = INSTRUCTIONS[kind]
    truth = repr([{"instruction_id": [kind], "kwargs": [arguments or None]}])
    assert [VERIFIERS["ifeval"](response, truth) for response in (good, bad, " ")] == [1, 0, 0]


def test_ifeval_gives_the_share_followed_and_reads_json_text():
    truth = (
        """['{"instruction_id": ["punctuation:no_comma", "detectable_format:title"], "kwargs": [null, {"x": null}]}']"""
    )
    assert len(ifeval.paper.CHECKS | ifeval.training.CHECKS) == 54 and VERIFIERS["ifeval"]("no title", truth) == 0.5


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


NEAR_MISSES = [
    *((".5", "5"), ("25", ".25"), ("5!", "5"), ("9", "9!"), ("(n-1)!", "n-1"), ("x**2", "2x"), ("10**-3", "7")),
    *(("\N{HEAVY MINUS SIGN}5", "5"), ("5 km", r"5\text{ cm}"), ("5", r"5 \text{ or more}"), ("A or B", "A and B")),
    *(("x=1 or y=2", "x=1 and y=2"), ("2 multiplied by x", "2"), ("5 sixths of the cake", "5"), ("4 xyz^2", "4")),
]


@pytest.mark.parametrize(
    ("completion", "truth", "expected"),
    [
        ("Final Answer: The area of the field is 36.", "36", 1),
        ("Final Answer: The area is not 36.", "36", 0),
        ("Final Answer: The area is at least 36.", "36", 0),
        ("Final Answer: Half of the area is 36.", "36", 0),
        ("Final Answer: The area is 36 or 37.", "36", 0),
        ("**Answer:** 41 \N{WHITE HEAVY CHECK MARK}", "41", 1),
        ("**Answer: 41** birds in the tree.", "41", 1),
        ("**Answer: 41** birds or so, or 42.", "41", 0),
        ("**Answer: 41** thousand birds in all.", "41", 0),
        (r"\boxed{8 km}", "8", 1),
        (r"\boxed{8}", "8 km", 1),
        (r"\boxed{8 km}", "8 cm", 0),
        (r"\boxed{8 xy}", "8", 0),
        ("She pays 9\N{POUND SIGN}", "9", 1),
        (r"\boxed{4,3}", "$3$ and $4$", 1),
        (r"\boxed{3}", "$3$ and $4$", 0),
        (r"\boxed{x<1 \text{ and } x>3}", r"x<1 \text{ or } x>3", 0),
        (r"\boxed{2\sqrt(7)}", r"2\sqrt7", 1),
        (r"$x=\boxed{3}$, or $x=\boxed{-4}$", "-4, 3", 1),
        (r"\boxed{3} and \boxed{-4}", "-4", 0),
        (r"\boxed{3}, \boxed{5}, \boxed{-4}", "5, -4", 0),
        (r"\boxed{3}. No, it is \boxed{-4}", "-4", 1),
        (r"\boxed{3}, or rather \boxed{-4}", "-4", 1),
        (r"\boxed{\frac14} or \boxed{0.25}", "0.25", 1),
        (r"x=\boxed{2}, y=\boxed{1}", r"x=\boxed{1}, y=\boxed{2}", 0),
        (r"y=\boxed{2}, x=\boxed{1}", r"x=\boxed{1}, y=\boxed{2}", 1),
        *((rf"\boxed{{{answer}}}", truth, 0) for answer, truth in NEAR_MISSES),
        (r"\boxed{-4}", r"\boxed{3} and \boxed{-4}", 0),
    ],
)
def test_math_sees_through_words_and_joins_boxes_without_getting_laxer(completion, truth, expected):
    assert VERIFIERS["math"](completion, truth) == expected


# Each kind's arguments, a response that follows it, and one that does not.
FURTHER_INSTRUCTIONS = {
    "copy:repeat_phrase": ({"phrase": "a b c", "small_n": 2}, "a x c, a y c", "a x c, a b c"),
    "copy:copy": ({"prompt_to_repeat": "Go"}, "go", "go on"),
    "copy:copying_simple": ({"prompt_to_repeat": "Go"}, "Go", "Stop"),
    "copy:copying_multiple": ({"prompt_to_repeat": "Go", "N": 2}, "Go ****** Go", "Go"),
    "new:copy_span_idx": ({"prompt_to_repeat": "abcdef", "n_start": 1, "n_end": 3}, "bc", "bcd"),
    "detectable_format:sentence_hyphens": ({}, "We go.-We stay.", "We go. We stay."),
    "detectable_format:square_brackets": ({}, "[a] [b]", "[a] b"),
    "detectable_format:bigram_wrapping": ({}, "<<a b>> <<c d>>", "<<a b>> c d"),
    "keywords:no_adjacent_consecutive": ({}, "bee ant", "ant Bee"),
    "keywords:word_once": ({"keyword": "cat"}, "a Cat", "cat cat"),
    "keywords:word_count_different_numbers": ({"keyword": "a", "frequency": 2, "relation": "at least"}, "a a", "a"),
    "keywords:exclude_word_harder": ({"keyword": "cat"}, "the cats sat", "the cat sat"),
    "keywords:palindrome": ({}, "at noon", "at night"),
    "keywords:keyword_specific_position": ({"keyword": "cat", "n": 2, "m": 2}, "Hi. My cat sat.", "My cat sat. Hi."),
    "keywords:start_end": ({}, "Go on, go", "Go on, go."),
    "paragraphs:paragraphs": ({}, "a\n***\nb", "a\n\nb"),
    "paragraphs:paragraphs2": ({}, "a\n\nb", "a\n\nb\n\nc"),
    "first_word:first_word_answer": ({"first_word": "so"}, "So it is", "It is so"),
    "first_word:first_word_sent": ({"first_word": "so"}, "So it is. So be it.", "So it is. Be it."),
    "last_word:last_word_answer": ({"last_word": "so"}, "It is so.", "So it is."),
    "last_word:last_word_sent": ({"last_word": "so"}, "Is it so? Just so.", "Is it? Just so."),
    "punctuation:punctuation_dot": ({}, "Hi!", "Hi."),
    "punctuation:punctuation_exclamation": ({}, "Hi.", "Hi!"),
    "letters:letter_counting": ({"N": 3, "relation": "less than"}, "a 1 b", "abc"),
    "letters:letter_counting2": ({"letter": "a", "let_frequency": 2, "let_relation": "at least"}, "A a", "a"),
    "count:lowercase_counting": ({"N": 1}, "Hi there", "hi there"),
    "count:counting_composition": ({"n_sent": 1, "n_words": 3}, "We go. *** We sit. *** We run.", "We go. *** We sit."),
    "count:count_unique": ({}, "a b c", "a b a"),
    "count:count_increment_word": ({"keyword1": "x", "keyword2": "y"}, "x y y", "x x y"),
    "verify_keywords": ({"keyword_list": ["a", "b"]}, "A b", "a"),
    "verify_keyword_frequency": ({"word": "a", "N": 2}, "A a an", "a a a"),
    "validate_forbidden_words": ({"forbidden_words": ["cat"]}, "dog", "Cats"),
    "verify_letter_frequency": ({"letter": "a", "N": 1}, "A a", "a a"),
    "validate_response_language": ({"language": "de"}, "Das ist ein sehr schönes Haus.", "This is a very fine house."),
    "verify_paragraph_count": ({"N": 2}, "a\n* * *\nb", "a\n* * *"),
    "validate_word_constraint": ({"N": 3, "quantifier": "around"}, "a b c d", "a b c d e"),
    "verify_sentence_constraint": ({"N": 1, "quantifier": "at most"}, "Mr. Li is in.", "Go. Now."),
    "validate_paragraphs": ({"N": 2, "first_word": "So", "i": 2}, "a\n\nSo b", "So a\n\nb"),
    "verify_postscript": ({"postscript_marker": "P.S."}, "a P.S. b", "a P.S."),
    "validate_placeholders": ({"N": 2}, "[a] [b]", "[a]"),
    "verify_bullet_points": ({"N": 2}, "* a\n - b", "* a"),
    "validate_title": ({}, "<<a>>", "<a>"),
    "validate_choice": ({"options": ["yes", "no"]}, "no", "maybe"),
    "validate_highlighted_sections": ({"N": 2}, "*a* *b*", "*a* b*"),
    "validate_sections": ({"N": 2, "section_splitter": "Part"}, "Part 1 Part 2", "Hi Part 1 Part 2"),
    "validate_json_format": ({}, "[1]", "[1"),
    "validate_repeat_prompt": ({"original_prompt": "Why"}, "Why? So.", "So. Why?"),
    "validate_two_responses": ({}, "a ****** b", "a ****** a"),
    "validate_uppercase": ({}, "A B", "A b"),
    "validate_lowercase": ({}, "a b", "A b"),
    "validate_frequency_capital_words": ({"N": 2, "quantifier": "at least"}, "AB CD", "AB Cd"),
    "validate_end": ({"end_phrase": "Bye"}, "So. Bye", "Bye."),
    "validate_quotation": ({}, '"a"', '"a" b'),
    "validate_no_commas": ({}, "a b", "a, b"),
}


@pytest.mark.parametrize("kind", ifeval.training.CHECKS | ifeval.func_name.CHECKS)
def test_open_instructs_further_instructions(kind):
    arguments, right, wrong = FURTHER_INSTRUCTIONS[kind]
    truth = (
        [{"instruction_id": [kind], "kwargs": [arguments]}]
        if ":" in kind
        else {"func_name": kind, "N": None, **arguments}
    )
    assert [VERIFIERS["ifeval"](text, json.dumps(truth)) for text in (right, wrong)] == [1, 0]
