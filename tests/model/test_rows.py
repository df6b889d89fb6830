"""Prefix trees against one sequence at a time."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from open_rl.model import attention, logprobs, products
from open_rl.model.rows import Row, pack
from open_rl.model.tree import build_tree
from open_rl.model.weights import hf_name, named_parameters
from tests.support import both_models, plain_logprobs

CPU = torch.device("cpu")
# With three tokens, prompts and completions share prefixes of every length, and some are equal. 0 is EOS.
pieces = st.lists(st.integers(0, 2), min_size=1, max_size=9)
trees = st.lists(st.tuples(pieces, pieces), min_size=1, max_size=8)


@pytest.mark.parametrize("family", ["llama", "olmo3"])
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(pairs=trees, pack_length=st.integers(1, 60), header=st.sampled_from([0, 3, 110]), small=st.booleans())
def test_random_trees_give_each_sequences_own_logprobs_and_gradient(
    tiny_model, family, pairs, pack_length, header, small
):
    pairs = [([3 + n % 50 for n in range(header)] + prompt, completion) for prompt, completion in pairs]
    model, reference = both_models(tiny_model(family))
    model.zero_grad()
    reference.zero_grad()
    rows = pack(pairs, pack_length + header)
    assert sorted(index for row in rows for index in row) == list(range(len(pairs)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(products, "_PREFERS_ONEDNN", pack_length % 2 == 0)
        if small:  # Makes these short rows take the paths of long ones.
            patch.setattr(attention, "_SMALL_BLOCK", 2)
            patch.setattr(attention, "_WINDOW_BLOCK", 4)
            patch.setitem(logprobs._SLICE_LOGITS, "cpu", 1)
            patch.setattr(products, "_SMALL_WEIGHT", 1)
            patch.setattr(products, "_FEW_ROWS", 8)
            patch.setattr(logprobs, "_KEPT_LOGITS", 6 * 64)
        for members in rows:
            row = Row([pairs[index] for index in members], CPU)
            assert len(row) <= pack_length + header or len(members) == 1
            found = row.logprobs(model, 0.7)
            expected = torch.cat([plain_logprobs(reference, *pairs[index], 0.7) for index in members])
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
            weights = torch.linspace(-1, 2, len(found)) / len(found)
            with products.accumulating_in_place():
                (found @ weights).backward()
            (expected @ weights).backward()
    expected = dict(reference.named_parameters())
    for name, parameter in named_parameters(model).items():
        torch.testing.assert_close(parameter.grad, expected[hf_name(name, family)].grad, atol=1e-4, rtol=1e-4)


@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(pieces, min_size=1, max_size=8))
def test_a_tree_holds_each_distinct_prefix_once(sequences):
    prefixes = {tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))}
    tree = build_tree(sequences)
    assert len(tree) == len(prefixes)
    assert [tree.tokens[path].tolist() for path in tree.paths] == sequences


@pytest.mark.parametrize("window", [None, 3])
def test_the_gpu_kernels_mask_is_the_trees(window):
    """FlexAttention runs uncompiled here, forward only, which checks the mask and not the kernel."""
    sequences = [[1, 2, 3, 4, 5, 6], [1, 2, 3, 7, 8], [1, 9, 9, 9, 9], [4, 4]]
    tree = build_tree(sequences)
    q, k, v = torch.randn(1, 4, len(tree), 16), torch.randn(1, 2, len(tree), 16), torch.randn(1, 2, len(tree), 16)
    with pytest.warns(UserWarning), torch.no_grad():
        torch.nn.attention.flex_attention._WARNINGS_SHOWN.clear()
        found = attention.TreeLayout(tree, CPU).attend_flex(q, k, v, 0.25, window)
    for path in tree.paths:
        distance = torch.arange(len(path))[:, None] - torch.arange(len(path))
        mask = (distance >= 0) & (distance < (window or 99))
        alone = (tensor[:, :, path] for tensor in (q, k, v))
        expected = torch.nn.functional.scaled_dot_product_attention(*alone, mask, scale=0.25, enable_gqa=True)
        torch.testing.assert_close(found[:, :, path], expected, atol=1e-5, rtol=0)


def test_entropy_and_its_gradient_across_slices(monkeypatch):
    monkeypatch.setitem(logprobs._SLICE_LOGITS, "cpu", 1)
    hidden = torch.randn(5, 4, requires_grad=True)
    weight = torch.randn(70, 4, requires_grad=True)
    index = torch.tensor([0, 0, 3, 4])
    targets = torch.tensor([0, 69, 16, 15])
    policy = torch.distributions.Categorical(logits=hidden[index] @ weight.T / 0.7)
    found = logprobs.token_logprobs(hidden, weight, index, targets, 0.7, True)
    expected = (policy.log_prob(targets), policy.entropy())
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(each[0] @ each[1], (hidden, weight)) for each in (found, expected)), atol=1e-4, rtol=1e-4
    )


def test_logprobs_never_hold_tokens_by_vocabulary(monkeypatch):
    monkeypatch.setitem(logprobs._SLICE_LOGITS, "cpu", 10_000)
    monkeypatch.setattr(logprobs, "_KEPT_LOGITS", 10_000)
    hidden, weight = torch.randn(400, 4, requires_grad=True), torch.randn(1000, 4, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        logprobs.token_logprobs(hidden, weight, torch.arange(400), torch.arange(400), 1.0)[0].sum().backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 4 * 10_000
