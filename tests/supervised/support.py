"""Small data for SFT and DPO, and their losses from transformers, run on one turn at a time."""

import torch

from tests import talker
from tests.support import plain_logprobs, text_gradients


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def conversation(number):
    """Of one to three answers, which think. The talker's template drops that thinking once the user goes on."""
    messages = []
    for turn in range(1 + number % 3):
        messages += [user(f"Ask {number}.{turn}"), assistant(f"<think>so {turn}</think>Say {'x' * (number % 5)}{turn}")]
    return messages


def pair(number):
    *prompt, chosen = conversation(number)
    return {"prompt": prompt, "chosen": [chosen], "rejected": [assistant(f"No {'y' * (number % 4)}")]}


ROWS = {
    "sft": [{"messages": conversation(number)} for number in range(7)],
    "dpo": [pair(number) for number in range(7)],
}


def turn_logprobs(model, before, answer):
    """The prompt is the template's for generation, and the model then writes the answer and ends its turn."""
    tokenizer = talker.make_tokenizer()
    prompt = tokenizer.apply_chat_template(before, add_generation_prompt=True)["input_ids"]
    return plain_logprobs(model, prompt, tokenizer.encode(answer["content"] + "<|im_end|>"))


def sft_loss(model, rows):
    logprobs = []
    for messages in (row["messages"] for row in rows):
        logprobs += [turn_logprobs(model, messages[:place], messages[place]) for place in range(1, len(messages), 2)]
    return -torch.cat(logprobs).mean()


def dpo_margins(model, reference, rows, beta=0.1, reduce=torch.sum):
    def reward(row, side):
        own, theirs = (turn_logprobs(each, row["prompt"], row[side][0]).double() for each in (model, reference))
        return beta * reduce(own - theirs.detach())

    return torch.stack([reward(row, "chosen") - reward(row, "rejected") for row in rows])


def dpo_loss(*arguments, **options):
    return -torch.nn.functional.logsigmoid(dpo_margins(*arguments, **options)).mean()


def gradient_of(loss, model):
    model.zero_grad()
    loss.backward()
    return text_gradients(model)


def stretches(shown):
    """Returns the sequences that `open-rl data` shows as text, with what is trained on in ⟦⟧."""
    return [
        "".join(each.get("context") or f"⟦{each['trained']}⟧" for each in sequence["text"])
        for sequence in shown["sequences"]
    ]
