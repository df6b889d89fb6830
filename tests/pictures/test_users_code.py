"""Pictures to and from tools, agents, reward functions and the judge."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image

from open_rl import InputError
from open_rl.environments.results import ToolResult
from tests import seeing, talker, tiny
from tests.rewards.test_judge import FIVE, reply
from tests.servers import json_server
from tests.support import rows_of, traces_of
from tests.toy_pictures import as_base64, slide


def are_same(images, expected):
    return [np.asarray(each).tolist() for each in images] == [np.asarray(each).tolist() for each in expected]


def assert_sampled_with(folder, turn, images):
    logprobs = seeing.plain_logprobs(
        seeing.load_reference(folder), turn["prompt_tokens"], turn["completion_tokens"], images
    )
    assert logprobs.tolist() == pytest.approx(turn["logprobs"], abs=1e-4)


def test_reward_functions_get_images_as_in_trl(see, rows):
    seen = []

    def reward(completions, prompts, image=None, images=None, **kwargs):
        seen.append((prompts[0], (image or [None])[0], (images or [None])[0]))
        return [float(index) for index in range(len(completions))]

    chats = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows_of(rows[0])]
    see(reward_fn=reward, dataset_mixer_list=[tiny.write_rows(rows[0].with_name("chats.jsonl"), chats)])
    for messages in rows[1][:3]:
        expected = seeing.images_in(messages)
        prompt, image, images = next(each for each in seen if are_same(seeing.images_in(each[0]), expected))
        assert [part.get("text") for part in prompt[0]["content"]] == [
            part.get("text") for part in messages[0]["content"]
        ]
        assert are_same(images or [image], expected)


@pytest.mark.parametrize("sees", [True, False])
def test_the_judge_sees_the_rows_pictures(cli, rows, sees):
    requests = []
    row = rows_of(rows[0])[2] | {"completion": "So.", "verifier": "general"}
    with json_server(lambda request: requests.append(json.loads(request.body)) or reply(FIVE)) as url:
        flags = ["--llm_judge_model", "m", "--llm_judge_url", url, "--llm_judge_sees_images", sees]
        status, _, errors = cli("score", tiny.write_rows(rows[0].with_name("judged.jsonl"), [row]), *flags)
    assert status == 0, errors
    content = requests[-1]["messages"][1]["content"]
    if not sees:
        assert json.loads(content)["response"] == "So."
        return
    first_mark, first, second_mark, second, data = content
    question = json.loads(data["text"])["conversation"][0]["content"]
    assert question == f"is {first_mark['text']} like\n{second_mark['text']}\nor not?"
    for part, expected in zip((first, second), seeing.images_in(rows[1][2]), strict=True):
        sent = Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])))
        assert np.abs(np.asarray(sent, float) - np.asarray(expected)).mean() < 20


@pytest.mark.slow
def test_an_agent_sends_pictures_through_each_api(see, vision_model, rows):
    given = [{"api": api, "image": "first.png"} for api in ("chat", "responses", "messages")]
    data = tiny.write_rows(rows[0].with_name("apis.jsonl"), given)
    settings = {"dataset_mixer_list": [data], "num_unique_prompts_rollout": 3, "num_samples_per_prompt_rollout": 2}
    samples = traces_of(see(agent_fn=f"{seeing.CODE}:agent", reward_fn=[], **settings), 1)
    images = [seeing.picture(1), slide(1)]
    assert len(samples) == 6
    for sample in samples:
        assert sample["reward"] >= 0 and "failure" not in sample
        assert sample["prompt_tokens"] == seeing.processors_tokens(vision_model(), [seeing.user(*images, "so?")])
        assert_sampled_with(vision_model(), sample, images)


def test_a_kind_of_episode_adds_a_picture_to_the_rows(see, vision_model, rows):
    folder = see(environment_kind=f"{seeing.CODE}:OwnKind", reward_fn=[], response_length=200)
    for sample in traces_of(folder, 1)[::4]:
        images = [*seeing.images_in(rows[1][sample["row"]]), slide(1)]
        assert_sampled_with(vision_model(), talker.turns_of(sample)[1], images)


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize(
    ("family", "call"),
    [
        ("qwen3_5", "<tool_call>\n<function=show>\n<parameter=number>\n3\n</parameter>\n</function>\n</tool_call>"),
        ("idefics3", "<show>3</show>"),
        ("gemma3", "<show>3</show>"),
    ],
)
def test_a_tool_returns_a_picture(see, vision_model, monkeypatch, tmp_path, family, call):
    """The model's first turn is replaced by the call."""
    from open_rl.engines.embedded.engine import EmbeddedEngine
    from open_rl.engines.interface import make_completion

    sample = EmbeddedEngine.sample

    async def calling(engine, tokens, sampling, **others):
        own = await sample(engine, tokens, sampling, **others)
        if others["pictures"]:
            return own
        ids = engine.decoder.tokenizer.encode(call) + [0] * (family == "qwen3_5")
        return make_completion(ids, [-5.0] * len(ids), "stop", sampling, engine.decoder.tokenizer)

    def reward(completions, **kwargs):
        assert all(are_same(seeing.images_in(messages), [slide(3)]) for messages in completions)
        return [float(index) for index in range(len(completions))]

    monkeypatch.setattr(EmbeddedEngine, "sample", calling)
    settings = {"tools": f"{seeing.CODE}:show", "response_length": 300, "per_turn_max_tokens": 4, "reward_fn": reward}
    settings |= {"dataset_mixer_list": [tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": [seeing.user("go")]}])]}
    folder = see(family, **settings, num_unique_prompts_rollout=1, callbacks={"gap_guard": None})
    for episode in traces_of(folder, 1):
        assert "failure" not in episode and "here: xxx<image " in episode["conversation"][1]["content"]
        assert_sampled_with(vision_model(family), talker.turns_of(episode)[1], [slide(3)])


def test_a_long_result_is_cut_and_keeps_its_pictures():
    blocks = [{"type": "text", "text": "x" * 50}, {"type": "image", "data": as_base64(slide(1))}, {"type": "audio"}]
    result = ToolResult.of_blocks(blocks).cut_to(10)
    (picture,) = result.pictures.values()
    assert result.text == f"{'x' * 10}{picture.mark}\n[47 characters cut]" and are_same([picture.open()], [slide(1)])
    assert ToolResult.of_tool([{"type": "image", "name": "cat"}, 1]).text == "[{'type': 'image', 'name': 'cat'}, 1]"


def test_an_episodes_picture_is_refused_or_ignored_by_a_model_of_text(fit):
    settings = {"environment_factory": f"{seeing.CODE}:Slides", "reward_fn": [], "num_training_steps": 1}
    with pytest.raises(InputError, match=r"reads only text.*ignore_images"):
        fit(**settings)
    assert traces_of(fit(**settings, ignore_images=True).output_dir, 1)[0]["prompt"].endswith("?look<eos>:")
