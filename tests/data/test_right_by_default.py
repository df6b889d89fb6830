"""Under default settings a row is read as its author meant it, or refused with the way out."""

import json

import pytest

from open_rl import InputError
from open_rl.config import load_config
from open_rl.data.chat import PromptEncoder
from open_rl.data.columns import read_example
from open_rl.data.settings import DataSettings
from open_rl.environments.chat_format import ChatFormat
from open_rl.run.planning import make_plan
from tests import talker, tiny
from tests.support import as_flags, printed_rows

ASK = [{"role": "user", "content": "What is 3+4?"}]
GAME = """class Game:
    def reset(self, **row):
        return str(row["level"])

    def get_reward(self):
        return 1
"""


@pytest.fixture
def rows_file(tmp_path):
    return lambda rows, name="rows": str(tiny.write_rows(tmp_path / f"{name}.jsonl", rows))


@pytest.fixture
def plan(base_settings, tmp_path):
    def make(data, **settings):
        own = {"dataset_mixer_list": data, "output_dir": tmp_path / "run"}
        return make_plan(load_config(None, base_settings | own | settings))

    return make


def texts_of(prompts):
    return [prompt.example.messages[-1]["content"] for prompt in prompts]


def numbered(numbers):
    return [{"prompt": str(number)} for number in numbers]


@pytest.mark.parametrize("truth", [7, 0.5, True, [3, 4], {"x": 1}, "7", [], ""])
@pytest.mark.parametrize("column", ["ground_truth", "answer", "reward_model"])
def test_a_function_gets_the_ground_truth_that_the_data_holds(cli, rows_file, tmp_path, truth, column):
    (tmp_path / "same.py").write_text(
        "def trl(completions, **kwargs):\n"
        "    return [repr(kwargs['ground_truth'][0]) == completions[0] and kwargs['my_level'] == [2]]\n"
        "def verl(data_source, solution_str, ground_truth, extra_info):\n"
        "    return repr(ground_truth) == solution_str\n"
    )
    cell = {"ground_truth": truth} if column == "reward_model" else truth
    data = rows_file([{"completion": repr(truth), column: cell, "My Level": 2}])
    flags = ["--reward_workers", 0, "--reward_fn", f"{tmp_path}/same.py:trl", f"{tmp_path}/same.py:verl"]
    assert printed_rows(cli("score", data, *flags))[0]["reward"] == 2


def test_a_csvs_cells_stay_text_and_so_does_any_truth_on_request(plan, rows_file, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,ground_truth\nq,007\n")
    assert plan(tmp_path / "rows.csv").prompts[0].example.given_truth == "007"
    data = rows_file([{"prompt": "q", "ground_truth": 7}])
    assert plan(data, raw_reward_arguments=False).prompts[0].example.given_truth == "7"


def test_only_training_prompts_that_cannot_fit_the_model_are_dropped(plan, rows_file):
    """The model's context is 512, the answer has 12 tokens, and the template adds 2."""
    lengths = [3, 300, 498, 499]
    data = rows_file([{"prompt": "x" * length} for length in lengths])
    assert list(map(len, texts_of(plan(data).prompts))) == [3, 300, 498]

    held_out = rows_file([{"prompt": "y" * length} for length in lengths[:3]], "eval")
    limited = plan(data, dataset_mixer_eval_list=held_out, max_prompt_token_length=10)
    assert (len(limited.prompts), len(limited.eval_prompts)) == (1, 3)
    with pytest.raises(InputError, match=r"501 tokens.* eval_response_length 12 exceed the context"):
        plan(held_out, dataset_mixer_eval_list=data)


def test_a_held_out_prompt_is_never_dropped_unasked(plan, rows_file, tmp_path):
    data = rows_file([{"prompt": "q" * length} for length in (*range(5, 25), *range(600, 620))])
    roomy = tiny.save_model(tmp_path / "long", "olmo2", max_position_embeddings=1024)
    chosen = texts_of(plan(data, holdout_share=0.5, model_name_or_path=roomy).eval_prompts)
    with pytest.raises(InputError, match=r"exceed the context.* filter_eval_rows"):
        plan(data, holdout_share=0.5)
    filtered = texts_of(plan(data, holdout_share=0.5, filter_eval_rows=True).eval_prompts)
    assert len(chosen) == 20 and filtered == [text for text in chosen if len(text) < 600] != chosen


@pytest.mark.parametrize(("lack", "cause"), [({"answer": ""}, "no answer"), ({"question": None}, "no prompt")])
def test_an_eval_row_that_cannot_be_used_is_refused(plan, rows_file, lack, cause):
    row = {"question": "Why?", "answer": 1}
    settings = {"dataset_mixer_eval_list": rows_file([row, row | lack], "eval"), "reward_fn": [], "verifier": "gsm8k"}
    data = rows_file([{"question": "How?", "answer": 1}])
    with pytest.raises(InputError, match=f"1 with {cause}; the first is row 2.* filter_eval_rows"):
        plan(data, **settings)
    assert len(plan(data, **settings, filter_eval_rows=True).eval_prompts) == 1


def test_one_long_prompt_does_not_lengthen_every_row(plan, rows_file, tmp_path):
    model = tiny.save_model(tmp_path / "long", "olmo2", max_position_embeddings=40_000)
    data = rows_file([*numbered(range(50)), {"prompt": "x" * 30_000}])
    planned = plan(data, model_name_or_path=model)
    assert len(planned.prompts) == 51 and planned.row_tokens <= 2048


@pytest.mark.parametrize(
    ("training", "evals", "sizes"),
    [(0.9, [0.1], (90, 10)), (50, [25, 25], (50, 50)), (1.0, [10], (90, 10)), (0.95, [0.1], (90, 10))],
)
def test_parts_of_one_source_are_disjoint_and_the_eval_is_the_same_whatever_is_trained(
    plan, rows_file, training, evals, sizes
):
    data = rows_file(numbered(range(100)))
    eval_mix = [each for amount in evals for each in (data, amount)]
    planned = plan([data, training], dataset_mixer_eval_list=eval_mix)
    trained, evaluated = set(texts_of(planned.prompts)), set(texts_of(planned.eval_prompts))
    assert (len(trained), len(evaluated)) == sizes and not trained & evaluated
    alone = plan(rows_file(numbered([200]), "other"), dataset_mixer_eval_list=eval_mix)
    assert texts_of(alone.eval_prompts) == texts_of(planned.eval_prompts)


def test_the_evals_rows_leave_any_other_source_unless_the_eval_is_the_training_set(plan, rows_file):
    data, benchmark = rows_file(numbered(range(6))), rows_file([{"question": " 4"}, {"question": "9"}], "benchmark")
    assert texts_of(plan(data, dataset_mixer_eval_list=benchmark).prompts) == list("01235")
    assert len(plan(data, dataset_mixer_eval_list=benchmark, hold_out_eval=False).prompts) == 6
    meant = plan(data, dataset_mixer_eval_list=data)
    assert texts_of(meant.prompts) == texts_of(meant.eval_prompts) == list("012345")
    with pytest.raises(InputError, match=r"Every training row .* hold_out_eval false"):
        plan([data, 3], dataset_mixer_eval_list=data)


def under_system(system, text):
    return {"prompt": [{"role": "system", "content": system}, {"role": "user", "content": text}]}


@pytest.mark.parametrize(
    ("trained", "evaluated"),
    [
        ({"prompt": "1"}, {"prompt": "1", "tools": None}),
        ({"prompt": "1"}, {"prompt": "1", "environment": "math"}),
        ({"prompt": "1<eos>:"}, {"prompt": "1"}),
        ({"prompt": "1"}, {"prompt": "1<eos>:"}),
    ],
)
def test_rows_that_give_the_same_tokens_are_the_same(plan, rows_file, trained, evaluated):
    data, benchmark = rows_file([trained, {"prompt": "2"}]), rows_file([evaluated], "benchmark")
    assert texts_of(plan(data, dataset_mixer_eval_list=benchmark).prompts) == ["2"]
    other = {"dataset_mixer_list": rows_file(numbered([3]), "other"), "dataset_mixer_eval_list": benchmark}
    assert texts_of(plan([], tasks={"a": {"dataset_mixer_list": data}, "b": other}).prompts) == ["2", "3"]


def test_a_system_turn_that_is_replaced_tells_no_rows_apart(plan, cli, rows_file, tmp_path):
    (tmp_path / "system.txt").write_text("Be brief.")
    override = {"system_prompt_override_file": tmp_path / "system.txt"}
    data = rows_file([under_system(system, str(number)) for system in "ab" for number in range(10)])
    as_written, replaced = plan(data, holdout_share=0.25), plan(data, holdout_share=0.25, **override)
    held = texts_of(replaced.eval_prompts)
    assert held == texts_of(as_written.eval_prompts) and set(held) & set(texts_of(as_written.prompts))
    assert texts_of(replaced.prompts) == [text for text in "0123456789" * 2 if text not in held]
    printed = printed_rows(cli("data", data, *as_flags({"holdout_share": 0.25, **override})))
    assert [row["messages"][-1]["content"] for row in printed] == texts_of(replaced.prompts)


def test_with_tools_rows_are_the_same_if_the_model_is_offered_the_same(plan, rows_file, talker_model):
    data = rows_file([{"prompt": "1", "tools": tools} for tools in (["calculator"], [], [SCHEMA])])
    benchmark = rows_file(numbered([1]), "benchmark")
    planned = plan(data, dataset_mixer_eval_list=benchmark, model_name_or_path=talker_model, tools="calculator")
    assert [prompt.example.columns["tools"] for prompt in planned.prompts] == [[]]


def test_rows_are_the_same_only_if_the_game_or_the_model_gets_the_same(plan, rows_file, talker_model, tmp_path):
    (tmp_path / "game.py").write_text(GAME)
    data = rows_file([{"prompt": "Play.", "level": level % 20} for level in range(40)])
    game = plan(
        data, model_name_or_path=talker_model, environment_factory=f"{tmp_path}/game.py:Game", holdout_share=0.2
    )
    trained, held = ({each.example.columns["level"] for each in side} for side in (game.prompts, game.eval_prompts))
    assert (len(trained), len(held)) == (16, 4) and not trained & held

    with pytest.raises(InputError, match="holdout_share"):
        plan(data, holdout_share=0.2)  # The model alone sees no difference.
    tools = rows_file([{"prompt": "Call it.", "tools": [{"name": f"tool{n}"}]} for n in range(10)], "tools")
    assert len(plan(tools, holdout_share=0.2).eval_prompts) == 2


@pytest.fixture
def with_template(plan, talker_model, tmp_path):
    """Returns the tokenizer of a published template, and what our plan makes of rows under it."""

    def make(name, rows, **settings):
        tokenizer = talker.make_tokenizer(talker.published_template(name) if "{" not in name else name)
        tokenizer.save_pretrained(tmp_path / "tokenizer")
        data = tiny.write_rows(tmp_path / "templated.jsonl", rows(tokenizer) if callable(rows) else rows)
        models = {"model_name_or_path": talker_model, "tokenizer_name_or_path": tmp_path / "tokenizer"}
        return tokenizer, list(plan(data, **models, **settings).prompts)

    return make


CONVERSATIONS = [
    ASK,
    [{"role": "system", "content": "Be brief."}, *ASK],
    [*ASK, {"role": "assistant", "content": "8"}, *ASK],
]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3", "gemma3", "deepseek_r1_distill", "phi3", "glm4moe"])
def test_a_prompt_that_has_been_through_the_template_is_taken_as_it_is(with_template, name):
    def render(tokenizer, messages):
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    def rows(tokenizer):
        texts = [render(tokenizer, messages) for messages in CONVERSATIONS]
        about_it = f"What does this mean: {texts[0]}"
        without_bos = texts[0].removeprefix("<bos>")
        return [{"prompt": each} for each in (*texts, [{"role": "user", "content": without_bos}], about_it)]

    tokenizer, prompts = with_template(name, rows)
    about_it = [{"role": "user", "content": prompts[-1].example.prompt}]
    expected = [render(tokenizer, messages) for messages in (*CONVERSATIONS, ASK, about_it)]
    assert [each.tokens for each in prompts] == tokenizer(expected, add_special_tokens=False)["input_ids"]
    assert [each.example.opens_thinking for each in prompts[:4]] == [name == "deepseek_r1_distill"] * 4


@pytest.mark.parametrize(
    "text", ["<start_of_turn>user\nWhy?<end_of_turn>\n<start_of_turn>model\n", "<|im_start|>user\nWhy?"]
)
def test_a_prompt_from_another_template_or_half_of_one_is_refused(with_template, text):
    with pytest.raises(InputError, match=r"none that this model's template makes.* apply_chat_template"):
        with_template("qwen2_5", [{"prompt": text}])
    tokenizer, (prompt,) = with_template("qwen2_5", [{"prompt": text}], apply_chat_template="never")
    assert tokenizer.decode(prompt.tokens) == text


@pytest.mark.parametrize("name", ["qwen2_5", "llama3", "glm4_7", "laguna", "idefics3"])
def test_a_templated_prompt_is_neither_wrapped_again_nor_shows_the_answer(name):
    tokenizer = talker.make_tokenizer(talker.published_template(name))
    encoder = PromptEncoder(tokenizer, DataSettings())

    def render(messages, calls=True):
        if name == "idefics3":
            messages = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=calls)

    def encoded(prompt):
        return tokenizer.decode(encoder.encode([read_example({"prompt": prompt}, "row", DataSettings())])[0].tokens)

    for messages in CONVERSATIONS:
        assert encoded(render(messages)) == encoded(messages) == render(messages)
    with pytest.raises(InputError, match="has other messages too"):
        encoded(under_system("Be brief.", render(ASK))["prompt"])
    for calls in (False, True):
        with pytest.raises(InputError, match="the model must not see"):
            encoded(render([*ASK, {"role": "assistant", "content": "7"}], calls))


def with_arguments(arguments):
    call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


SCHEMA = {"name": "add", "parameters": {"a": "int"}}
CALL = with_arguments('{"a": 9}')
WITHOUT_TOOLS = "{% for m in messages if m.role != 'tool' %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
DESCRIBED = (
    f"You can use these tools:\n{json.dumps(SCHEMA)}\n\nTo call one, write:\n"
    '<tool_call>\n{"name": "NAME", "arguments": {"ARGUMENT": VALUE}}\n</tool_call>'
)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"prompt": ASK, "tools": [{"type": "function", "function": SCHEMA}]},
            f"[system]{DESCRIBED}[user]What is 3+4?",
        ),
        ({"prompt": ASK, "functions": json.dumps([SCHEMA])}, f"[system]{DESCRIBED}[user]What is 3+4?"),
        ({"prompt": [{**ASK[0], "functions": json.dumps(SCHEMA)}]}, f"[system]{DESCRIBED}[user]What is 3+4?"),
        (
            {"prompt": [*ASK, CALL, {"role": "tool", "content": "77"}]},
            '[user]What is 3+4?[assistant]<tool_call>\n{"name": "add", "arguments": {"a": 9}}\n</tool_call>'
            "[user]<tool_response>\n77\n</tool_response>",
        ),
    ],
)
def test_tools_and_calls_that_the_template_drops_are_written_into_the_messages(with_template, row, expected):
    tokenizer, (prompt,) = with_template(WITHOUT_TOOLS, [row])
    assert tokenizer.decode(prompt.tokens) == f"{expected}[assistant]"
    assert [turn["content"] for turn in prompt.example.prompt] == [turn["content"] for turn in row["prompt"]]


def test_a_template_that_shows_tools_and_calls_is_left_to_do_so(with_template):
    row = {"prompt": [*ASK, CALL, {"role": "tool", "content": '"77"\n'}], "tools": [{"function": SCHEMA}]}
    tokenizer, (prompt,) = with_template("qwen2_5", [row])
    messages = [*ASK, with_arguments({"a": 9}), row["prompt"][-1]]
    expected = tokenizer.apply_chat_template(messages, row["tools"], tokenize=False, add_generation_prompt=True)
    assert tokenizer.decode(prompt.tokens) == expected


JOINS_ARGUMENTS = (
    "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{{ '(' + c.function.arguments + ')' }}"
    "{% endfor %}{% endfor %}[assistant]"
)


@pytest.mark.parametrize(
    ("name", "wanted"),
    [("llama3_1", {"a": 9}), ("qwen3_5_nothink", {"a": 9}), (JOINS_ARGUMENTS, '{"a": 9}')],
)
def test_a_calls_arguments_get_the_form_that_the_template_wants(with_template, name, wanted):
    def turns(arguments):
        return [*ASK, with_arguments(arguments), {"role": "tool", "content": "77"}]

    tokenizer, prompts = with_template(name, [{"prompt": turns(each)} for each in ({"a": 9}, '{"a": 9}')])
    expected = tokenizer.apply_chat_template(turns(wanted), tokenize=False, add_generation_prompt=True)
    assert [tokenizer.decode(prompt.tokens) for prompt in prompts] == [expected] * 2


def test_without_a_system_turn_tools_are_described_in_the_users(with_template):
    tokenizer, (prompt,) = with_template("gemma", [{"prompt": ASK, "tools": [SCHEMA]}])
    question = f"<bos><start_of_turn>user\n{DESCRIBED}\n\nWhat is 3+4?<end_of_turn>\n"
    assert tokenizer.decode(prompt.tokens) == f"{question}<start_of_turn>model\n"

    encoder = PromptEncoder(tokenizer, DataSettings())
    example = read_example({"prompt": ASK}, "row", DataSettings())
    assert ChatFormat(encoder, "vllm_hermes", True).render(ASK, example, [SCHEMA]).startswith(question)


TEMPLATED = "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"prompt": TEMPLATED, "tools": [SCHEMA]}, {}),
        ({"prompt": "Why?", "functions": [SCHEMA]}, {"apply_chat_template": "messages"}),
        ({"prompt": "Why?", "chat_template_kwargs": {"enable_thinking": False}}, {}),
    ],
)
def test_a_column_that_cannot_reach_the_prompt_is_refused(with_template, row, settings):
    with pytest.raises(InputError, match="set template_columns to optional"):
        with_template("qwen2_5", [row], **settings)
    _, prompts = with_template("qwen2_5", [row, {"prompt": row["prompt"]}], **settings, template_columns="optional")
    assert prompts[0].tokens == prompts[1].tokens


def test_a_templated_prompt_that_shows_its_tools_is_taken(with_template):
    def rows(tokenizer):
        text = tokenizer.apply_chat_template(ASK, [SCHEMA], tokenize=False, add_generation_prompt=True)
        return [{"prompt": each, "tools": [SCHEMA]} for each in (text, ASK)]

    _, prompts = with_template("qwen2_5", rows)
    assert prompts[0].tokens == prompts[1].tokens


def with_parts(*parts, **fields):
    return {"prompt": [{"role": "user", "content": [*parts, {"type": "text", "text": "What is this?"}], **fields}]}


@pytest.mark.parametrize(
    "cells",
    [
        {"image": "cat.png"},
        {"image": "0042"},
        {"Images": [{"bytes": None, "path": "cat.png"}]},
        {"videos": ["a.mp4"]},
        {"image_path": "cat.png"},
        {"image_url": "https://pictures.invalid/cat"},
        {"image_1": {"path": "cat.png"}},
        {"question_image": "cat.JPG"},
        {"audio": "cat.wav"},
        with_parts({"type": "image", "text": None}),
        with_parts({"type": "input_audio", "input_audio": {"data": "AAAA"}}),
        with_parts(images=["cat.png"]),
    ],
)
def test_media_that_the_model_would_not_see_are_refused(plan, rows_file, cells):
    without = {"prompt": "Why?", "images": [], "image": "python:3.11", "has_image": False, "image_caption": "A cat."}
    data = rows_file([{"prompt": "What is this?", **cells}, without])
    with pytest.raises(InputError, match=r"1 rows of .* have an image|line 1(: the picture| has 1 places)"):
        plan(data)
    assert texts_of(plan(data, ignore_images=True).prompts) == ["What is this?", "Why?"]


def test_an_environments_image_is_a_container_unless_it_is_a_picture(cli, rows_file):
    def read(image):
        return cli("data", rows_file([{"prompt": "Fix it.", "image": image}]), "--environment_factory", "game.py:Game")

    assert printed_rows(read("ubuntu")) and "cat.png does not exist" in read("cat.png")[2]


VERLS = {"data_source": "mine", "reward_model": {"ground_truth": "7"}}
OTHER = [{"role": "user", "content": "Why?"}]
PREFILLED = [*ASK, {"role": "assistant", "content": "So"}]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Why?"}, ["Why?"]),
        ({"prompt": "3+4", "messages": ASK}, ["What is 3+4?"]),
        ({"prompt": ASK, "messages": PREFILLED}, ["What is 3+4?"]),
        ({"prompt": "user: Why?", "messages": OTHER, "dataset": "math", "ground_truth": "7"}, ["Why?"]),
        ({"prompt": OTHER, "messages": ASK, **VERLS}, ["Why?"]),
        ({"prompt": PREFILLED, **VERLS}, ["What is 3+4?", "So"]),
    ],
)
def test_a_plain_reading_or_one_that_the_layout_shows_needs_no_warning(plan, rows_file, caplog, row, expected):
    (prompt,) = plan(rows_file([row])).prompts
    assert [turn["content"] for turn in prompt.example.messages] == expected
    assert [record for record in caplog.records if record.levelname == "WARNING"] == []


@pytest.mark.parametrize(
    ("row", "setting", "value", "expected"),
    [
        ({"prompt": "Why?", "messages": ASK}, "prefer_prompt_column", True, ["Why?"]),
        ({"prompt": OTHER, "messages": ASK}, "prefer_prompt_column", False, ["What is 3+4?"]),
        ({"question": "Who?", "context": "Ann ran."}, "show_passage", True, ["Ann ran.\n\nWho?"]),
        ({"question": "Who?", "Passage": "Ann ran."}, "show_passage", False, ["Who?"]),
        ({"prompt": PREFILLED}, "last_assistant_turn", "drop", ["What is 3+4?"]),
        ({"prompt": PREFILLED}, "last_assistant_turn", "continue", ["What is 3+4?", "So"]),
    ],
)
def test_a_real_guess_is_refused_until_a_setting_decides(plan, cli, rows_file, row, setting, value, expected):
    data = rows_file([row])
    with pytest.raises(InputError, match=f"1 rows of .* Set {setting}"):
        plan(data)
    assert setting in cli("data", data)[2]
    (prompt,) = plan(data, **{setting: value}).prompts
    assert [turn["content"] for turn in prompt.example.messages] == expected


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "phi3", "llama3"])
def test_a_role_that_the_template_does_not_know_is_shown_or_refused(plan, rows_file, talker_model, template):
    def prompt_of(role):
        messages = [{"role": "system", "content": "Be kind."}, {"role": role, "content": "Be brief."}, *ASK]
        settings = {"chat_template_name": talker.folder_of_templates() / f"{template}.jinja"}
        prompt = plan(rows_file([{"messages": messages}]), model_name_or_path=talker_model, **settings).prompts[0]
        assert prompt.example.prompt == messages
        return talker.make_tokenizer().decode(prompt.tokens)

    text = prompt_of("developer")
    assert text.index("Be kind.") < text.index("Be brief.") < text.index("3+4")
    if template == "llama3":  # It writes any role out.
        assert "narrator" in prompt_of("narrator")
    else:
        with pytest.raises(InputError, match="does not show a message of the role 'narrator'"):
            prompt_of("narrator")


def test_a_header_that_all_prompts_share_makes_a_cpus_rows_less_long(plan, rows_file):
    def row_tokens(template):
        return plan(rows_file([{"question": template.format(n)} for n in range(10)])).row_tokens

    # Either prompt has 403 tokens.
    assert (row_tokens("{}" + "x" * 400), row_tokens("x" * 400 + "{}")) == (4 * 403, 4 * 403 - 600)
