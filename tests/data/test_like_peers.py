"""Rows mean here what they mean in TRL and verl, or we say how they differ."""

import dataclasses
import json

import datasets
import pytest
import yaml
from tokenizers import processors
from trl import GRPOConfig, GRPOTrainer
from trl.data_utils import apply_chat_template

from open_rl import InputError
from open_rl.config import SETTINGS, load_config
from open_rl.config.peers import COUNTERPARTS
from open_rl.config.presets import PRESETS
from tests import tiny
from tests.support import ROOT, printed_rows, traces_of

ASK = [{"role": "user", "content": "3+4?"}]
DATASETS = {
    "integers": [{"prompt": ASK, "ground_truth": 7, "Level Name": "a"}],
    "booleans and floats": [{"prompt": ASK, "ground_truth": False, "answer": 0.5}],
    "json text": [{"prompt": ASK, "ground_truth": '["7", "seven"] ', "extra_info": '{"a": 1}'}],
    "lists": [{"prompt": ASK, "ground_truth": [3, 4]}],
    "string prompts": [{"prompt": "add 3+4: ", "answer": "7", "completion": "7"}],
    "text with tools": [{"prompt": "add 3+4: ", "tools": [{"name": "sum"}]}],
    "messages with tools": [{"prompt": ASK, "tools": [{"name": "sum"}], "chat_template_kwargs": {"brief": True}}],
    "both columns": [
        {"prompt": ASK, "messages": [{"role": "user", "content": "no"}, {"role": "assistant", "content": "7"}]}
    ],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its tokenizer puts BOS before plain text, and its template does not."""
    folder, tokenizer = tiny.save_model(tmp_path_factory.mktemp("model")), tiny.make_tokenizer(pad_token="<eos>")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<bos> $A", special_tokens=[("<bos>", tiny.BOS)]
    )
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", DATASETS)
@pytest.mark.slow_after_first_case
def test_prompt_ids_and_reward_arguments_equal_trls(fit, model, tmp_path, name):
    def record(completions, **arguments):
        calls.append({"completions": completions, **arguments})
        return [0.0, 1.0]

    class Noting(GRPOTrainer):
        def _tokenize_prompts(self, prompts):
            found = super()._tokenize_prompts(prompts)
            prompt_ids.extend(found[0])
            return found

    data, calls, prompt_ids = datasets.Dataset.from_list(DATASETS[name]), [], []
    sizes = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 3, "max_steps": 1}
    quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    Noting(str(model), record, GRPOConfig(tmp_path / "trl", **sizes, **quiet), data).train()
    ours = {"num_unique_prompts_rollout": 1, "num_samples_per_prompt_rollout": 2, "num_training_steps": 1}
    result = fit(
        **ours, like="trl", model_name_or_path=model, dataset_mixer_list=data, reward_fn=record, reward_workers=0
    )

    assert [sample["prompt_tokens"] for sample in traces_of(result.output_dir, 1)] == prompt_ids
    theirs, ours = calls
    assert ours.keys() == theirs.keys() and type(ours["completions"][0]) is type(theirs["completions"][0])
    for key in ours.keys() - {"completions", "completion_ids", "trainer_state", "log_metric", "log_extra"}:
        assert repr(ours[key]) == repr(theirs[key])


def first_trace(fit, tmp_path, rows, **settings):
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    return traces_of(fit(dataset_mixer_list=data, num_training_steps=1, **settings).output_dir, 1)[0]


@pytest.mark.parametrize(("like", "expected"), [("trl", "3+4?<eos>let me"), ("verl", "3+4?<eos>let me<eos>:")])
def test_a_last_assistant_turn(fit, tmp_path, like, expected):
    row = {"prompt": [*ASK, {"role": "assistant", "content": "let me"}]}
    assert first_trace(fit, tmp_path, [row], like=like)["prompt"] == expected
    if like == "trl":
        assert apply_chat_template(row, tiny.make_tokenizer())["prompt"] == expected


TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}.{% endfor %}{% for turn in messages %}{{ turn.content }}"
    "{{ turn.functions }}{% for call in turn.tool_calls %}{{ call.function.arguments.a }}{% endfor %}{% endfor %}"
    "{{ 'quick' if enable_thinking is false else 'slow' }}"
)
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add", "arguments": {"a": 9}}}]}
TOOLS = [{"type": "function", "function": {"name": "add"}}]


@pytest.mark.parametrize(
    ("row", "setting", "expected"),
    [
        ({"prompt": [*ASK, CALL, {"role": "tool", "content": "7"}]}, {}, "3+4?97slow"),
        ({"prompt": ASK, "tools": TOOLS}, {}, "add.3+4?slow"),
        ({"prompt": ASK, "tools": json.dumps(TOOLS)}, {}, "add.3+4?slow"),
        ({"prompt": [{**ASK[0], "functions": "sum"}]}, {}, "3+4?sumslow"),
        ({"prompt": ASK}, '{"enable_thinking": false}', "3+4?quick"),
        ({"prompt": ASK, "chat_template_kwargs": {"enable_thinking": True}}, {"enable_thinking": False}, "3+4?slow"),
        ({"conversations": [{"from": "human", "value": "3+4?"}, {"from": "gpt", "value": "7"}]}, {}, "3+4?slow"),
    ],
)
def test_all_that_a_row_has_for_the_template_reaches_it(fit, tmp_path, row, setting, expected):
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    found = first_trace(fit, tmp_path, [row], chat_template_name=tmp_path / "t.jinja", chat_template_kwargs=setting)
    assert found["prompt"] == expected


def test_a_variable_that_the_template_ignores_is_refused(fit):
    with pytest.raises(InputError, match="enable_thinking, which the chat template does not use"):
        fit(chat_template_kwargs={"enable_thinking": False})


def test_a_mapping_in_a_config_file_keeps_its_types(tmp_path):
    (tmp_path / "c.yaml").write_text("chat_template_kwargs: {enable_thinking: false, budget: 1e3}")
    assert load_config(tmp_path / "c.yaml").data.chat_template_kwargs == {"enable_thinking": False, "budget": 1000}


def test_verls_gsm8k_rows_want_their_marker(cli, tmp_path):
    texts = ["It is 1200.", "#### 1,200", "#### 1200\nor 3", "#### 3 #### 1200.0"]
    rows = [
        {"completion": text, "data_source": "openai/gsm8k", "reward_model": {"ground_truth": "1200"}} for text in texts
    ]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    assert [row["reward"] for row in printed_rows(cli("score", data, "--like", "verl"))] == [0, 1, 1, 0]
    assert [row["reward"] for row in printed_rows(cli("score", data))] == [0, 1, 1, 0]
    assert [row["reward"] for row in printed_rows(cli("score", data, "--no_gsm8k_needs_marker"))] == [1, 1, 0, 1]


@pytest.mark.parametrize("like", ["trl", "verl"])  # open-instruct's is in test_open_instruct.py.
def test_a_preset_yields_to_the_users_settings_and_is_stored_resolved(like, tmp_path):
    assert load_config(None, {"like": like}).defaults.items() >= PRESETS[like].items()
    own = {
        "loss_fn": "sapo",
        "advantage_estimator": "rloo",
        "active_sampling": True,
        "sft_messages_key": "q",
        "reward_fn": "f:g",
    }
    config = load_config(None, {"like": like, "response_length": 5, **own})
    assert config.rollout.response_length == 5 and config.data.raw_reward_arguments
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"format_version": 2, **config.values()}))
    assert load_config(tmp_path / "config.yaml") == config


@pytest.mark.parametrize(
    ("given", "ours"),
    [
        (["--num_generations", "8"], "TRL's. Use num_samples_per_prompt_rollout"),
        (["--epsilon", "0.2"], "Use clip_lower"),
        (["--max-completion-length=9"], "Use response_length"),
        (["actor_rollout_ref.rollout.n=8"], "verl's. Use num_samples_per_prompt_rollout"),
        (["+data.max_prompt_length=8"], "Use max_prompt_token_length"),
        (["--critic.optim.lr", "1"], "Use critic_learning_rate"),
    ],
)
def test_a_peers_setting_is_answered_with_ours(cli, given, ours):
    status, _, errors = cli("check", *given)
    assert status == 2 and ours in errors and "Did you mean" not in errors


def test_the_page_for_peers_has_every_counterpart_and_none_hides_a_setting_of_ours():
    page = (ROOT / "docs" / "trl-and-verl.md").read_text()
    for each in COUNTERPARTS:
        theirs = f"{each.trl} {each.verl}".split()
        assert each.ours in SETTINGS and SETTINGS.keys() & theirs <= {"train_batch_size"}
        assert any(all(f"`{name}`" in line for name in (each.ours, *theirs)) for line in page.splitlines())


def test_verls_train_batch_size_is_not_taken_for_that_of_sft():
    with pytest.raises(InputError, match="num_unique_prompts_rollout"):
        load_config(None, {"train_batch_size": 256}).check_training()


def test_none_of_trls_settings_gets_the_nearest_spelling():
    for name in {field.name for field in dataclasses.fields(GRPOConfig) if field.name[0] != "_"} - SETTINGS.keys():
        with pytest.raises(InputError, match="has no meaning here"):
            load_config(None, {name: 1})


@pytest.mark.parametrize("like", PRESETS)
def test_a_transcripts_reference_answer_never_reaches_the_prompt(fit, tmp_path, like):
    row = {"messages": [*ASK, {"role": "assistant", "content": "7"}]}
    assert first_trace(fit, tmp_path, [row], like=like, vllm_num_engines=0)["prompt"] == "3+4?<eos>:"
