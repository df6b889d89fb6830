"""Pictures as data sets store them."""

import base64
import json
import random
import struct
import tracemalloc
import zlib
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image

from open_rl import InputError
from open_rl.config import load_config
from open_rl.model.settings import ModelSettings
from open_rl.model.source import open_model
from open_rl.pictures.picture import Picture
from open_rl.pictures.tokens import with_placeholders
from open_rl.run.planning import make_plan
from tests import seeing, tiny
from tests.seeing import file_of, picture, user
from tests.support import REWARDS, printed_rows, rows_of

CAT, DOG = picture(1), picture(2)
CAT_IN_BASE64 = base64.b64encode(file_of(CAT)).decode()
URL = f"data:image/png;base64,{CAT_IN_BASE64}"
WHY = {"type": "text", "text": "why?"}


@pytest.fixture
def write(tmp_path):
    (tmp_path / "data" / "more").mkdir(parents=True)
    CAT.save(tmp_path / "data" / "cat.png")
    DOG.save(tmp_path / "data" / "more" / "dog.png")
    return lambda *rows, name="rows.jsonl": tiny.write_rows(tmp_path / "data" / name, rows)


@pytest.fixture
def prompts(vision_model, tmp_path):
    def read(source, family="idefics3", **settings):
        settings |= {"model_name_or_path": vision_model(family), "dataset_mixer_list": [source], "response_length": 8}
        settings |= {"reward_fn": f"{REWARDS}:varied", "output_dir": tmp_path / "run"}
        return list(make_plan(load_config(None, settings)).prompts)

    return read


def pixels_of(prompt):
    return [np.asarray(each.open()).tolist() for each in prompt.example.pictures.values()]


def parts(*content):
    return [{"role": "user", "content": list(content)}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "why?", "image": "cat.png"},
        {"prompt": "why?", " Image ": " cat.png "},
        {"prompt": "<image>why?", "images": ["cat.png"], "image_url": "https://example.org/cat.png"},
        {"prompt": "why?", "images": '["cat.png"]', "image": None},
        {"prompt": "why?", "image": {"bytes": None, "path": "cat.png"}},
        {"prompt": "why?", "image": URL},
        {"prompt": "why?", "image": CAT_IN_BASE64},
        {"prompt": "<image>why?", "images": [{"image": "cat.png", "max_pixels": 100}]},
        {"prompt": parts({"type": "image", "text": None}, WHY), "images": ["cat.png"]},
        {"prompt": parts({"type": "image", "image": "cat.png"}, WHY)},
        {"prompt": parts({"type": "image", "path": "cat.png"}, WHY), "image": "cat.png"},
        {"prompt": json.dumps(parts({"image": "cat.png"}, WHY))},
        {"messages": parts({"type": "image_url", "image_url": {"url": URL}}, WHY)},
        {"messages": parts({"type": "image", "source": {"type": "base64", "data": CAT_IN_BASE64}}, WHY)},
        {"messages": [{"role": "user", "content": "why?", "images": [CAT_IN_BASE64]}]},
        {"conversations": [{"from": "human", "value": "<image>why?"}, {"from": "gpt", "value": "So."}], "image": URL},
    ],
)
def test_every_form_gives_the_same_prompt(prompts, write, vision_model, row):
    (prompt,) = prompts(write(row))
    expected = seeing.processors_tokens(vision_model(), [user(CAT, "why?")])
    assert with_placeholders(prompt.token_array, seeing.PLACEHOLDER).tolist() == expected
    assert pixels_of(prompt) == [np.asarray(CAT).tolist()]


def test_data_sets_parquet_and_image_folders(prompts, write, tmp_path):
    expected = [each.tokens for each in prompts(write(*({"prompt": "why?", "image": name} for name in ["cat.png"])))]
    dataset = datasets.Dataset.from_dict({"prompt": ["why?"], "image": [CAT]})
    in_lists = datasets.Dataset.from_dict({"prompt": ["<image>why?"], "images": [[{"bytes": file_of(CAT)}]]})
    dataset.to_parquet(tmp_path / "trl.parquet")
    in_lists.to_parquet(tmp_path / "verl.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    metadata = write({"prompt": "why?", "file_name": "cat.png"}, name="metadata.jsonl")
    (tmp_path / "rows.csv").write_text("prompt,image\nwhy?,data/cat.png\n")
    files = [tmp_path / name for name in ("trl.parquet", "verl.parquet", "saved", "rows.csv")]
    for source in (dataset, in_lists, metadata, *files):
        assert [each.tokens for each in prompts(source)] == expected, source


def huge_png():
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", 10_000, 10_000, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", b"")


@pytest.mark.parametrize(
    ("row", "content", "message"),
    [
        ({"image": "gone.png"}, b"", r"gone\.png does not exist.*data file's folder"),
        ({"image": "bad.png"}, b"<html>", r"bad\.png is damaged"),
        ({"image": "bad.png"}, file_of(picture(1, (300, 300)))[:-200], r"bad\.png is damaged"),
        ({"image": "bad.png"}, file_of(picture(1, (300, 300)), "JPEG")[:-900], r"bad\.png is damaged"),
        ({"image": "bad.png"}, huge_png(), "10000 x 10000 pixels"),
        ({"image": "http://127.0.0.1:9/cat"}, b"", "no URL is fetched"),
        ({"prompt": "<image> or <image>?", "image": "cat.png"}, b"", "2 places for pictures.* and 1"),
        ({"prompt": "<image>why?", "images": []}, b"", "1 places for pictures.* and 0"),
        ({"prompt": parts({"type": "image"}, WHY)}, b"", "1 places for pictures.* and 0"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_bad_picture_is_an_error_with_its_row(prompts, write, tmp_path, row, content, message):
    (tmp_path / "data" / "bad.png").write_bytes(content)
    with pytest.raises(InputError, match=f"line 2.*{message}"):
        prompts(write({"prompt": "so?", "image": "cat.png"}, {"prompt": "why?"} | row))


def test_what_would_not_be_shown_is_refused(prompts, write, tmp_path):
    with pytest.raises(InputError, match="which the model would not get"):
        prompts(write({"prompt": "why?", "image": "cat.png", "image_2": "more/dog.png"}))
    picture(1, (1, 300)).save(tmp_path / "data" / "line.png")
    with pytest.raises(InputError, match=r"row 1: .*line\.png.*aspect ratio"):
        prompts(write({"prompt": "why?", "image": "line.png"}), "qwen3_5")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_photo_is_turned_as_its_exif_says(kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera lay on its side.
    upright = picture(1, (60, 100))
    photo = Picture.of(file_of(upright.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, lossless=True))
    assert photo.size == photo.open().size == (60, 100)
    assert np.abs(np.asarray(photo.open(), float) - np.asarray(upright)).mean() < 15


def test_transparency_is_white_and_16_bits_keep_their_greys():
    assert Picture.of(file_of(Image.new("RGBA", (2, 2)))).open().getpixel((0, 0)) == (255, 255, 255)
    grey = Image.fromarray(np.full((2, 2), 100 * 257, np.uint16))
    assert Picture.of(file_of(grey)).open().getpixel((0, 0)) == (100, 100, 100)


def test_a_picture_is_known_by_its_content_and_not_its_name(prompts, write, tmp_path):
    data = write({"prompt": "why?", "image": "cat.png"})
    (before,) = prompts(data)
    DOG.save(data.with_name("cat.png"))
    with pytest.raises(InputError, match="has changed since the run began"):
        pixels_of(before)
    (after,) = prompts(data)
    assert after.tokens != before.tokens and pixels_of(after) == [np.asarray(DOG).tolist()]

    CAT.save(tmp_path / "cat.png")
    assert prompts(tiny.write_rows(tmp_path / "rows.jsonl", rows_of(data)))[0].tokens == before.tokens


def test_rows_of_one_text_are_held_out_by_their_pictures(prompts, write):
    both = write({"prompt": "why?", "image": "cat.png"}, {"prompt": "why?", "image": "more/dog.png"})
    (left,) = prompts(both, dataset_mixer_eval_list=[write({"prompt": "why?", "image": URL}, name="eval.jsonl")])
    assert pixels_of(left) == [np.asarray(DOG).tolist()]


def test_a_place_for_a_picture_that_is_in_another_column_is_refused(prompts, write):
    with pytest.raises(InputError, match="read from the columns image and images"):
        prompts(write({"question": "<image>what?", "figure": "first.png"}))


def test_text_that_looks_like_a_mark_stays_text(prompts, write, vision_model):
    text = "what is <image 0123456789abcdef>, or <image>?"
    (prompt,) = prompts(write({"prompt": text}))
    assert text in seeing.processor_of(vision_model()).tokenizer.decode(prompt.tokens)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in seeing.FAMILIES),
        ("idefics3", {"size": {"longest_edge": 70}}),
        ("idefics3", {"do_resize": False}),
        ("qwen3_5", {"min_pixels": 64, "max_pixels": 4000}),
    ],
)
def test_the_tokens_of_any_size_are_counted_as_the_processor_makes_them(vision_model, family, options):
    processor = open_model(ModelSettings(str(vision_model(family)), mm_processor_kwargs=options)).processor
    theirs = seeing.processor_of(vision_model(family))
    rng = random.Random(0)
    for size in [(1, 1), (3, 3), (16, 16), (32, 16), *((rng.randint(4, 90), rng.randint(4, 90)) for _ in range(60))]:
        own = Picture.of(file_of(picture(0, size)))
        tokens = processor.tokenize(own.mark, {own.key: own}, theirs.tokenizer.encode)
        sizes = {"size": {"shortest_edge": 64, "longest_edge": 4000}} if "min_pixels" in options else options
        expected = theirs(text=[processor.in_templates], images=[[own.open()]], **sizes)["input_ids"][0]
        assert with_placeholders(np.array(tokens), seeing.PLACEHOLDER).tolist() == list(expected), size


def test_pictures_are_never_all_in_memory(prompts, tmp_path):
    rng = np.random.default_rng(0)
    files = [file_of(Image.fromarray(rng.integers(256, size=(300, 300, 3), dtype=np.uint8)), "BMP") for _ in range(120)]
    datasets.Dataset.from_dict({"prompt": ["why?"] * 120, "image": files}).to_parquet(tmp_path / "rows.parquet")
    prompts(datasets.Dataset.from_dict({"prompt": ["why?"], "image": files[:1]}))  # Imports what it needs.
    tracemalloc.start()
    try:
        assert len(prompts(tmp_path / "rows.parquet")) == 120
        assert tracemalloc.get_traced_memory()[1] < sum(map(len, files)) / 3
    finally:
        tracemalloc.stop()


def test_the_commands_name_the_pictures(cli, write, vision_model, tmp_path):
    data = write({"prompt": "why?", "image": "cat.png", "answer": "1"})
    (row,) = printed_rows(cli("data", data))
    assert row["images"] == [str(data.with_name("cat.png"))] and row["messages"][0]["content"].startswith("<image ")
    flags = ["--model_name_or_path", vision_model(), "--dataset_mixer_eval_list", data, "--response_length", 2]
    assert cli("eval", *flags, "--verifier", "gsm8k", "--rows", tmp_path / "rated.jsonl")[0] == 0
    assert Path(rows_of(tmp_path / "rated.jsonl")[0]["image"]).is_file()


def test_only_the_pictures_that_the_model_gets_are_named(cli, write, vision_model, tmp_path):
    data = write({"prompt": "why?", "image": "more/dog.png", "images": ["cat.png"], "answer": "1"})
    samples = tmp_path / "samples.jsonl"
    flags = ["--model_name_or_path", vision_model(), "--dataset_mixer_eval_list", data, "--response_length", 2]
    assert cli("eval", *flags, "--verifier", "gsm8k", "--samples", samples)[0] == 0
    (row,) = printed_rows(cli("data", data))
    assert rows_of(samples)[0]["images"] == row["images"] == [str(data.with_name("cat.png"))]
    assert printed_rows(cli("data", samples))[0]["messages"] == row["messages"]


@pytest.mark.parametrize("objective", [[], ["--objective", "sft"]], ids=["rl", "sft"])
@pytest.mark.parametrize("cell", [CAT, [CAT], file_of(CAT, "JPEG")], ids=["feature", "list", "bytes"])
def test_a_rows_only_picture_is_not_lost_in_a_column_of_another_name(cli, tmp_path, cell, objective):
    row = {"prompt": "why?", "completion": "So.", "answer": "1", "diagram": cell}
    datasets.Dataset.from_list([row]).to_parquet(tmp_path / "alone.parquet")
    datasets.Dataset.from_list([row | {"image": DOG}]).to_parquet(tmp_path / "beside.parquet")
    assert "which the model would not get" in cli("data", tmp_path / "alone.parquet", *objective)[2]
    assert cli("data", tmp_path / "beside.parquet", *objective)[0] == 0


@pytest.mark.parametrize(
    "cells",
    [
        {"img": "cat.png"},
        {"image_path": "cat.png"},
        {"file_name": "cat.png"},
        {"frames": ["cat.png", "more/dog.png"]},
        {"extra_info": {"file": "more/dog.png"}},
        {"imagePath": "elsewhere.jpg"},
        {"figure": "elsewhere.jpg"},
    ],
    ids=lambda cells: next(iter(cells)),
)
def test_a_pictures_path_in_a_column_of_another_name_is_refused(prompts, write, cells):
    data = write({"prompt": "so?"}, {"prompt": "why?"} | cells)
    with pytest.raises(InputError, match=r"which the model would not get.*image and images.*ignore_images"):
        prompts(data)
    assert len(prompts(data, ignore_images=True)) == 2


def test_a_demonstrations_picture_in_a_column_of_another_name_is_refused(write, vision_model, tmp_path):
    data = write({"prompt": "why?", "completion": "So.", "file_name": "cat.png"})
    settings = {"model_name_or_path": vision_model(), "dataset_mixer_list": [data], "output_dir": tmp_path / "run"}
    with pytest.raises(InputError, match=r"row 1 names the picture cat\.png in its column file_name"):
        make_plan(load_config(None, settings | {"objective": "sft"}))


def test_text_that_only_names_a_picture_file_is_not_refused(prompts, write, tmp_path):
    data = write({"prompt": "cat.png", "answer": "cat.png"}, {"prompt": "why?", "source": "scan.png"})
    assert len(prompts(data)) == 2
    CAT.save(tmp_path / "data" / "scan.png")  # The rows are cached by now.
    with pytest.raises(InputError, match=r"row 2 names the picture scan\.png in its column source"):
        prompts(data)


def test_a_pictures_path_is_left_to_a_text_model_or_an_environment(cli, write, vision_model, tiny_model):
    data = write({"prompt": "why?", "answer": "1", "file_name": "cat.png"})
    flags = ["data", data, "--response_length", 8, "--model_name_or_path"]
    assert "would not get" in cli(*flags, vision_model())[2]
    assert cli(*flags, vision_model(), "--environment_factory", "game.py:Game")[0] == 0
    assert cli(*flags, tiny_model())[0] == 0


def test_score_does_not_ask_a_judge_about_a_picture_that_it_would_not_get(cli, write):
    data = write({"prompt": "why?", "image_path": "cat.png", "completion": "1", "answer": "1"})
    judge = ["--verifier", "general-quality", "--llm_judge_model", "any", "--llm_judge_url", "http://127.0.0.1:9/v1"]
    assert "would not get" in cli("score", data, *judge)[2]
    assert cli("score", data, "--verifier", "gsm8k")[0] == 0
