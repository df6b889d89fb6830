"""Tiny random vision models with their real processors and templates, and what transformers makes of their inputs."""

import functools
import io
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer, PreTrainedTokenizerFast

from tests import talker, tiny
from tests.support import ROOT
from tests.toy_pictures import slide

FAMILIES = ("idefics3", "gemma3", "qwen3_5")
CODE = ROOT / "tests" / "toy_pictures.py"
_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
# The first ends a turn.
_CONTROLS = {
    "idefics3": ["<end_of_utterance>", "<|im_start|>", "<image>", "<fake_token_around_image>", "<global-img>", *_TILES],
    "gemma3": ["<end_of_turn>", "<bos>", "<image_soft_token>", "<start_of_image>", "<end_of_image>", "<start_of_turn>"],
    "qwen3_5": ["<|im_end|>", "<|im_start|>", "<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
}
PLACEHOLDER = 2
_TEMPLATES = {"idefics3": "smolvlm", "gemma3": "gemma3", "qwen3_5": "qwen3_5_nothink"}
_VIT = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 16, "num_attention_heads": 2, "patch_size": 4}


def _short_template(family):
    """For machines without TRL, which has the copies of the published ones."""
    written = {"idefics3": "<image>", "gemma3": "<start_of_image>"}.get(family)
    written = written or "<|vision_start|><|image_pad|><|vision_end|>"
    return (
        "{% for turn in messages %}{{ turn.role }}:{% if turn.content is string %}{{ turn.content }}{% else %}"
        "{% for part in turn.content %}{{ part.text if part.type == 'text' else '" + written + "' }}{% endfor %}"
        "{% endif %}{{ eos_token }}{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )


def _tokenizer(family, is_published):
    """Two line breaks are one token, as in the real ones, so a picture's text must be tokenised with its neighbours."""
    controls = _CONTROLS[family]
    words = [*controls, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, [("Ċ", "Ċ")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(word, normalized=False) for word in controls])
    named = dict(zip(("image_token", "boi_token", "eoi_token"), controls[2:], strict=False))
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=controls[0],
        bos_token=controls[1] if family != "qwen3_5" else None,
        chat_template=talker.published_template(_TEMPLATES[family]) if is_published else _short_template(family),
        extra_special_tokens=named if family == "gemma3" else {},
    )


def save_model(folder, family, spread=0.1, has_published_template=True, **text_fields):
    kind = family.removesuffix("_moe")
    tokenizer = _tokenizer(kind, has_published_template)
    shape = {"vocab_size": 320, "max_position_embeddings": 2048, "bos_token_id": None, **text_fields}
    if kind == "idefics3":
        text = tiny.make_config("llama", **shape, tie_word_embeddings=False, rope_parameters={"rope_theta": 1e3})
        own = {"vision_config": {**_VIT, "image_size": 16}, "scale_factor": 2, "image_token_id": PLACEHOLDER}
        own |= {"pad_token_id": None}
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        images = transformers.Idefics3ImageProcessorPil(**sizes)
        processor = transformers.Idefics3Processor(images, tokenizer, 4, tokenizer.chat_template)
    elif kind == "gemma3":
        # Its window is shorter than a picture, and so cuts what that sees of itself.
        text = tiny.make_config("gemma3_text", **shape)
        own = {"vision_config": {**_VIT, "image_size": 24, "vision_use_head": False}, "mm_tokens_per_image": 9}
        own |= {"image_token_index": PLACEHOLDER, "boi_token_index": 3, "eoi_token_index": 4}
        images = transformers.Gemma3ImageProcessorPil(size={"height": 24, "width": 24})
        processor = transformers.Gemma3Processor(images, tokenizer, tokenizer.chat_template, 9)
    else:
        text = tiny.make_config(f"{family}_text", **shape)
        tower = {"depth": 1, "hidden_size": 64, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 16}
        own = {"vision_config": {**tower, "out_hidden_size": text.hidden_size, "patch_size": 4}}
        own |= {"image_token_id": PLACEHOLDER, "vision_start_token_id": 3, "vision_end_token_id": 4}
        own |= {"video_token_id": 5, "tie_word_embeddings": text.tie_word_embeddings}
        processor = transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=256, max_pixels=1536)
        processor.processor_class = "Qwen3VLProcessor"

    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, text_config=text.to_dict(), **own))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(("A_log", "dt_bias")):
                parameter.fill_(-1)
            parameter.add_(torch.randn_like(parameter) * spread)
    model.generation_config = transformers.GenerationConfig(eos_token_id=0)
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
    return folder


def picture(seed, size=(30, 20)):
    """Noise in blocks, so that it survives scaling."""
    blocks = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def user(*parts):
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part} for part in parts
    ]
    return {"role": "user", "content": content}


@functools.cache
def processor_of(folder):
    if not AutoConfig.from_pretrained(folder).model_type.startswith("qwen"):
        processor = AutoProcessor.from_pretrained(folder)
        # As we do. Where torchvision is installed, its scaling moves log-probs by about 0.001.
        kind = getattr(transformers, type(processor.image_processor).__name__.removesuffix("Pil") + "Pil")
        processor.image_processor = kind.from_pretrained(folder)
        return processor
    # Its part for videos needs torchvision.
    tokenizer = AutoTokenizer.from_pretrained(folder)
    images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    with mock.patch.object(transformers.Qwen3VLProcessor, "check_argument_for_proper_class"):
        return transformers.Qwen3VLProcessor(images, tokenizer, None, tokenizer.chat_template)


def processors_tokens(folder, messages):
    inputs = processor_of(folder).apply_chat_template(messages, add_generation_prompt=True, tokenize=True)
    return [int(token) for token in inputs[0]]


def load_reference(folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForImageTextToText.from_pretrained(folder, **options)


def plain_logprobs(model, prompt, completion, images):
    """One sequence, alone. A placeholder that was sampled is a token like any other."""
    tokens = torch.tensor([prompt + completion])
    inputs = {"input_ids": tokens}
    if images:
        is_picture = (tokens == PLACEHOLDER) & (torch.arange(tokens.shape[1]) < len(prompt))
        pixels = processor_of(Path(model.name_or_path)).image_processor([images], return_tensors="pt")
        inputs |= {name: pixels[name] for name in pixels if name.startswith(("pixel", "image_grid"))}
        if model.config.model_type != "idefics3":
            inputs["token_type_ids" if model.config.model_type == "gemma3" else "mm_token_type_ids"] = is_picture.int()
        # transformers would take it for a part of a picture, so it goes in under an id that has the same embedding.
        inputs["input_ids"] = tokens.masked_fill((tokens == PLACEHOLDER) & ~is_picture, 0)
    embeddings = model.get_input_embeddings()
    hook = embeddings.register_forward_pre_hook(lambda _, given: (tokens,) if given[0].shape == tokens.shape else None)
    try:
        logits = model(**inputs, use_cache=False).logits[0, len(prompt) - 1 : -1]
    finally:
        hook.remove()
    return logits.log_softmax(-1)[torch.arange(len(completion)), completion]


def gradients_of(model, with_tower=False):
    """Under the names that `Gradients` has."""
    gradients = {}
    for name, value in model.named_parameters():
        in_text = name.replace("language_model.", "").replace("text_model.", "")
        if in_text != name or name.startswith("lm_head"):
            gradients[in_text] = value.grad
        elif with_tower:
            gradient = torch.zeros_like(value) if value.grad is None else value.grad
            gradients[f"vision.{name.removeprefix('model.')}".replace("tower.vision_model", "tower")] = gradient
    return gradients


def write_rows(folder):
    """Returns a data file, and each row's conversation for a processor."""
    folder.mkdir(exist_ok=True)
    first, second, tall = picture(1), picture(2), picture(3, (17, 45))
    for name, image in {"first": first, "second": second, "tall": tall}.items():
        image.save(folder / f"{name}.png")
    rows = [
        {"prompt": "what is it?", "image": "first.png"},
        {"prompt": "what is it?", "image": "second.png"},
        {"prompt": "is <image> like\n<image>\nor not?", "images": ["tall.png", "first.png"]},
        {"prompt": "what is it?", "images": []},
    ]
    asked = [
        user(first, "what is it?"),
        user(second, "what is it?"),
        user("is ", tall, " like\n", first, "\nor not?"),
        user("what is it?"),
    ]
    return tiny.write_rows(folder / "rows.jsonl", rows), [[message] for message in asked]


def images_in(messages):
    parts = (part for message in messages if isinstance(message["content"], list) for part in message["content"])
    return [part["image"] for part in parts if part["type"] == "image"]


def policy_gradient(model, samples, conversations, with_tower=False, tolerance=1e-4):
    """Of traced plain answers. Checks their tokens and the sampler's log-probs on the way."""
    model.zero_grad()
    total = sum(len(sample["completion_tokens"]) for sample in samples)
    for sample in samples:
        messages = conversations[sample["row"]]
        assert sample["prompt_tokens"] == processors_tokens(Path(model.name_or_path), messages)
        logprobs = plain_logprobs(model, sample["prompt_tokens"], sample["completion_tokens"], images_in(messages))
        torch.testing.assert_close(logprobs.detach(), torch.tensor(sample["logprobs"]), atol=tolerance, rtol=0)
        (-(sample["advantage"] * logprobs).sum() / total).backward()
    return gradients_of(model, with_tower)


def check_episodes(model, samples, tolerance=1e-4):
    """For those of `toy_pictures.Slides`. Returns their policy gradient."""
    model.zero_grad()
    total = sum(len(sample["completion_tokens"]) for sample in samples)
    for sample in samples:
        shown = [slide(0)]
        replies = [message["sampled"] for message in sample["conversation"] if "sampled" in message]
        assert len(replies) == 3
        for turn, reply in zip(talker.turns_of(sample), replies, strict=True):
            logprobs = plain_logprobs(model, turn["prompt_tokens"], turn["completion_tokens"], shown)
            torch.testing.assert_close(logprobs.detach(), torch.tensor(turn["logprobs"]), atol=tolerance, rtol=0)
            (-(sample["advantage"] * logprobs).sum() / total).backward()
            shown = [*shown, slide(len(reply))]
    return gradients_of(model)
