"""Users' code that returns, sends or reads pictures."""

import base64
import io

import numpy as np
from PIL import Image


def slide(number):
    blocks = np.random.default_rng(number).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((24, 16 + 8 * (number % 2)), Image.Resampling.NEAREST)


class Slides:
    """Answers each turn with a picture that depends on it."""

    def reset(self, **row):
        self.turns = 0
        return [{"type": "image", "image": slide(0)}, {"type": "text", "text": "look"}]

    def step(self, text):
        self.turns += 1
        return slide(len(text)), sum(map(ord, text)) % 5, self.turns == 3


def show(number: int):
    """Shows a slide.

    Args:
        number: Which one.
    """
    return [{"type": "text", "text": "here: " + "x" * number}, {"type": "image", "image": slide(number)}]


def as_base64(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def agent(row, base_url, api_key):
    """Sends the row's picture and then one of its own, through the API that the row names."""
    first, second = as_base64(row["image"]), as_base64(slide(1))
    if row["api"] == "messages":
        import anthropic

        client = anthropic.Anthropic(base_url=base_url.removesuffix("/v1"), api_key=api_key)
        sources = [{"type": "base64", "media_type": "image/png", "data": data} for data in (first, second)]
        parts = [*({"type": "image", "source": source} for source in sources), {"type": "text", "text": "so?"}]
        reply = client.messages.create(model="policy", max_tokens=4, messages=[{"role": "user", "content": parts}])
        return len(reply.content[0].text)

    import openai

    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    urls = [f"data:image/png;base64,{data}" for data in (first, second)]
    if row["api"] == "responses":
        parts = [*({"type": "input_image", "image_url": url} for url in urls), {"type": "input_text", "text": "so?"}]
        reply = client.responses.create(model="policy", input=[{"role": "user", "content": parts}])
        return len(reply.output_text)
    for address in ("http://127.0.0.1:9/cat.png", __file__, "data:image/png;base64,AAAA"):
        try:
            part = {"type": "image_url", "image_url": {"url": address}}
            client.chat.completions.create(model="policy", messages=[{"role": "user", "content": [part]}])
            return -100
        except openai.BadRequestError as error:
            assert "picture" in str(error)
    parts = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": "so?"}]
    reply = client.chat.completions.create(model="policy", messages=[{"role": "user", "content": parts}])
    return len(reply.choices[0].message.content or "")


class OwnKind:
    async def play(self, prompt, policy):
        first = await policy.reply(prompt.example.messages, max_tokens=3)
        more = {"role": "user", "content": [{"type": "image", "image": slide(1)}, {"type": "text", "text": "and?"}]}
        second = await policy.reply([*prompt.example.messages, first, more], max_tokens=3)
        return policy.finish(len(second["content"]))
