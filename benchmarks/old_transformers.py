"""Checks that another version of transformers reads an export as it reads the source. Run it with that version.

open-rl train quickstart --learning_rate 0 --num_training_steps 1 --output_dir runs/zero
OTHER_PYTHON benchmarks/old_transformers.py HuggingFaceTB/SmolLM2-135M-Instruct runs/zero/hf
"""

import argparse

import torch
import transformers

QUESTION = [{"role": "user", "content": "Tom has 17 apples, and gives 5 to each of 3 friends. How many are left? " * 8}]


@torch.no_grad()
def read(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    return tokens["input_ids"], model(**tokens).logits.log_softmax(-1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("export")
    options = parser.parse_args()
    (source_tokens, expected), (export_tokens, found) = read(options.source), read(options.export)
    print(f"transformers {transformers.__version__}: the same {source_tokens.numel()} tokens:", end=" ")
    print(f"{torch.equal(source_tokens, export_tokens)}; largest log-prob gap: {(found - expected).abs().max():g}")
