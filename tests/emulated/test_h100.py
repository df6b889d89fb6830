"""The kernels compile for an H100 and fit its shared memory. Nothing is run."""

import pytest
import torch
import triton
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget

from open_rl.learner.parallelism import Parallelism
from open_rl.learner.settings import LearnerSettings
from open_rl.model import logprobs
from open_rl.model.architecture import build_transformer
from open_rl.model.compiler import compiled, forget_compiled, vary_length
from open_rl.model.kernels import paged_attention
from open_rl.model.kernels.flex_attention import FlexLayout
from open_rl.model.tree import build_tree
from tests.emulated import patches
from tests.support import row_of

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def kernels():
    return patches.compile_triton_for_h100()


@pytest.fixture(autouse=True)
def all_fit(kernels):
    forget_compiled()
    kernels.clear()
    yield
    assert any(part in name for name in kernels for part in ("flex_attention_backward", "decoding", "_exp_"))
    assert 0 < max(kernels.values()) <= patches.H100_SHARED_BYTES, kernels


@pytest.mark.parametrize(
    ("heads", "key_heads", "head_dim", "dtype"),
    [(15, 5, 64, torch.bfloat16), (4, 1, 256, torch.bfloat16), (6, 6, 160, torch.float32), (2, 1, 320, torch.bfloat16)],
    ids=str,
)
def test_attention_compiles_for_odd_heads(heads, key_heads, head_dim, dtype):
    layout = FlexLayout(build_tree([[1] * 100]), CPU)
    shapes = [(len(layout.tokens), count, head_dim) for count in (heads, key_heads, key_heads)]
    q, k, v = (torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in shapes)
    layout.attend(0, q, k, v, 1.0, None).sum().backward()


@pytest.mark.parametrize(("group", "head_dim", "dtype"), [(3, 64, "bf16"), (8, 256, "bf16"), (1, 320, "fp32")])
def test_the_decoding_kernel_compiles(kernels, group, head_dim, dtype):
    kernel = paged_attention._attend_to_a_split
    padded = {"PADDED_GROUP": paged_attention._padded(group), "PADDED_DIM": paged_attention._padded(head_dim)}
    keys = paged_attention._keys_at_once(head_dim, 4 if dtype == "fp32" else 2)
    constants = {"GROUP": group, "DIM": head_dim, **padded, "KEYS": keys}
    kinds = [*[f"*{dtype}"] * 5, "*i32", "*i64", "*i64", "*fp32", "*fp32", "fp32", *["i32"] * 6, *["constexpr"] * 5]
    source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, kinds, strict=True)), constants)
    kernels["decoding"] = triton.compile(source, target=GPUTarget("cuda", 90, 32)).metadata.shared

    kernel = paged_attention._join_splits
    kinds = dict(zip(kernel.arg_names, ["*fp32", "*fp32", "*bf16", *["constexpr"] * 3], strict=True))
    source = triton.compiler.ASTSource(kernel, kinds, {"SPLITS": 16, "DIM": 96, "PADDED_DIM": 128})
    kernels["decoding, joined"] = triton.compile(source, target=GPUTarget("cuda", 90, 32)).metadata.shared


@pytest.mark.parametrize("with_entropy", [False, True])
def test_the_output_layers_kernels_compile_once_for_all_slices(with_entropy):
    before = patches.compiled_graphs()
    for rows, words in [(4096, 16_384), (700, 4480)]:
        logits = vary_length(torch.empty(rows, words), 0, 1)
        lse, grad, entropy, grad_entropy = (vary_length(torch.empty(rows), 0) for _ in range(4))
        compiled(logprobs._sums_alone)(logits, with_entropy)
        compiled(logprobs._gradient_of_logits_)(logits, lse, grad, entropy, grad_entropy if with_entropy else None)
    assert patches.compiled_graphs() - before == 2


def test_a_block_of_qwen3_4b_compiles_once_for_the_probe_and_once_for_all_rows():
    shape = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    config = AutoConfig.for_model(
        "qwen3", vocab_size=8, hidden_size=2560, intermediate_size=16, num_hidden_layers=2, **shape
    )
    model = build_transformer(config, torch.bfloat16)
    Parallelism(LearnerSettings(compile_model=True, gradient_checkpointing=True)).apply(model)
    model.to_empty(device=CPU)
    model._device = CPU
    before = patches.compiled_graphs()
    for length, is_trained in [(100, False), (1, True), (3072, True), (10_240, True), (700, True), (3000, False)]:
        with torch.set_grad_enabled(is_trained):
            found = row_of([([1] * length, [1])], CPU).logprobs(model, 1.0)
        if is_trained:
            found.sum().backward()
    assert patches.compiled_graphs() - before == 6
