"""Prints `open-rl check`'s plans for two large mixtures, which docs/clusters.md quotes. It needs only their shapes.

python -m benchmarks.large_mixtures
"""

import json
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.workloads import MODEL
from open_rl.cli import main

COMMON = {"model_type": "qwen3_moe", "vocab_size": 151_936, "max_position_embeddings": 40_960, "head_dim": 128}
COMMON |= {"num_experts": 128, "num_experts_per_tok": 8, "num_key_value_heads": 4, "norm_topk_prob": True}
FIELDS = ("num_hidden_layers", "hidden_size", "moe_intermediate_size", "num_attention_heads")
RUN = "--dataset_mixer_list builtin:arithmetic 512 --num_training_steps 100 --gpus 8 --async_steps 4"
RUN += " --response_length 8192 --num_samples_per_prompt_rollout 16 --pack_length 10240 --gradient_checkpointing true"
PLANS = {
    "Qwen3-30B-A3B": (
        (48, 2048, 768, 32),
        "--num_nodes 4 --num_learners_per_node 8 8 --vllm_num_engines 8 --vllm_tensor_parallel_size 2 "
        "--num_unique_prompts_rollout 64",
    ),
    "Qwen3-235B-A22B": (
        (94, 4096, 1536, 64),
        f"--num_nodes 32 --num_learners_per_node {'8 ' * 16} --vllm_num_engines 16 --vllm_tensor_parallel_size 8 "
        "--num_unique_prompts_rollout 256",
    ),
}

for name, (shape, flags) in PLANS.items():
    with tempfile.TemporaryDirectory() as folder:
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
        Path(folder, "config.json").write_text(json.dumps(COMMON | dict(zip(FIELDS, shape, strict=True))))
        for degree in (8, 1):
            print(f"\n{name}, with expert_parallel_degree {degree}", flush=True)
            main(["check", "--model_name_or_path", folder, *f"{RUN} {flags} --expert_parallel_degree {degree}".split()])
