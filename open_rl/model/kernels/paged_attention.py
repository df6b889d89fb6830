"""Attention from one new token for each sample to a paged KV cache, on a GPU. Importing this needs Triton.

A table gives the place in the cache of each of a sample's tokens, and the lengths are read on the device. No shape
depends on them, so a CUDA graph can hold the call, and its time goes with the tokens that are there.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# A program reads keys in tiles of this size at most. That is the fastest on an H100.
_TILE_KEYS, _TILE_BYTES = 128, 2**15
_SMALLEST_PRODUCT = 16  # Triton multiplies no smaller tiles.
# With few samples, each one's keys are split among several programs, so that about this many keep the GPU busy.
_PROGRAMS = 256
_MOST_SPLITS = 16
_NO_WINDOW = 2**30


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    states: Tensor,
    places: Tensor,
    rows: Tensor,
    positions: Tensor,
    scale: float,
    window: int | None,
) -> Tensor:
    """`q`, `k` and `v` are (sample, head, head_dim), and `states` is (key or value, key head, place, head_dim).

    Sample `i` attends to the places `places[rows[i], : positions[i] + 1]`. Its `k` and `v` are put in the last of them.
    """
    samples, heads, head_dim = q.shape
    key_heads = states.shape[1]
    splits = triton.next_power_of_2(max(1, min(_MOST_SPLITS, _PROGRAMS // (samples * key_heads))))
    out = q.new_empty(samples, heads, head_dim)
    parts = out if splits == 1 else q.new_empty(samples, heads, splits, head_dim, dtype=torch.float32)
    lse = q.new_empty(samples, heads, splits, dtype=torch.float32)
    _attend_to_a_split[samples, key_heads, splits](
        *(q.contiguous(), k.contiguous(), v, states[0], states[1], places, rows, positions, parts, lse),
        *(scale, window or _NO_WINDOW, *v.stride(), states.stride(1), places.stride(0)),
        GROUP=heads // key_heads,
        PADDED_GROUP=_padded(heads // key_heads),
        DIM=head_dim,
        PADDED_DIM=_padded(head_dim),
        KEYS=_keys_at_once(head_dim, states.element_size()),
    )
    if splits > 1:
        _join_splits[samples * heads,](parts, lse, out, SPLITS=splits, DIM=head_dim, PADDED_DIM=_padded(head_dim))
    return out


def _keys_at_once(head_dim: int, element_bytes: int) -> int:
    return max(_SMALLEST_PRODUCT, min(_TILE_KEYS, _TILE_BYTES // (_padded(head_dim) * element_bytes)))


def _padded(size: int) -> int:
    return max(_SMALLEST_PRODUCT, triton.next_power_of_2(size))


@triton.jit(do_not_specialize=["window", "places_stride"])
def _attend_to_a_split(
    queries: tl.tensor,
    new_keys: tl.tensor,
    new_values: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    places: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    v_sample_stride: tl.tensor,
    v_head_stride: tl.tensor,
    v_dim_stride: tl.tensor,
    head_stride: tl.tensor,
    places_stride: tl.tensor,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program: the query heads of one sample that share a key head, against one split of its keys."""
    sample = tl.program_id(0)
    key_head = tl.program_id(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)

    position = tl.load(positions + sample)
    start = tl.maximum(position + 1 - window, 0)
    share = tl.cdiv(position - start, splits)
    start += split * share
    end = tl.minimum(position, start + share)
    own_places = places + tl.load(rows + sample) * places_stride

    dims = tl.arange(0, PADDED_DIM)[None, :]
    in_group = tl.arange(0, PADDED_GROUP) < GROUP
    heads = (sample * tl.num_programs(1) + key_head) * GROUP + tl.arange(0, PADDED_GROUP)
    is_real = in_group[:, None] & (dims < DIM)
    q = tl.load(queries + heads[:, None] * DIM + dims, mask=is_real, other=0.0)

    # The first split also has the new token. No program reads that from the cache, so none waits for its writing.
    is_new = (split == 0) & (dims < DIM)
    new_k = tl.load(new_keys + (sample * tl.num_programs(1) + key_head) * DIM + dims, mask=is_new, other=0.0)
    v_offsets = sample * v_sample_stride + key_head * v_head_stride + dims * v_dim_stride
    new_v = tl.load(new_values + v_offsets, mask=is_new, other=0.0)
    head_start = key_head.to(tl.int64) * head_stride
    new_offsets = head_start + tl.load(own_places + position).to(tl.int64) * DIM + dims
    tl.store(keys + new_offsets, new_k, mask=is_new)
    tl.store(values + new_offsets, new_v, mask=is_new)

    # Softmax as it goes along: the largest score so far, and sums that are relative to it.
    largest = tl.where(split == 0, tl.sum(q.to(tl.float32) * new_k.to(tl.float32), 1) * scale, -1e30)
    total = tl.full([PADDED_GROUP], 1.0, tl.float32)  # In the other splits, the first key shrinks this to 0.
    weighted = tl.zeros([PADDED_GROUP, PADDED_DIM], tl.float32) + new_v.to(tl.float32)
    while start < end:
        index = start + tl.arange(0, KEYS)
        is_key = index < end
        place = tl.load(own_places + index, mask=is_key, other=0).to(tl.int64)
        offsets = head_start + place[:, None] * DIM + dims
        k = tl.load(keys + offsets, mask=is_key[:, None] & (dims < DIM), other=0.0)
        v = tl.load(values + offsets, mask=is_key[:, None] & (dims < DIM), other=0.0)
        scores = tl.where(is_key[None, :], tl.dot(q, tl.trans(k), input_precision="ieee") * scale, -1e30)
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights = tl.exp(scores - new_largest[:, None])
        shrink = tl.exp(largest - new_largest)
        total = total * shrink + tl.sum(weights, 1)
        weighted = weighted * shrink[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        largest = new_largest
        start += KEYS

    results = heads * splits + split
    tl.store(out + results[:, None] * DIM + dims, weighted / total[:, None], mask=is_real)
    tl.store(lse + results, largest + tl.log(total), mask=in_group)


@triton.jit
def _join_splits(
    parts: tl.tensor, lse: tl.tensor, out: tl.tensor, SPLITS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr
) -> None:
    """One program: the mean over one head's splits, by their shares of the softmax. One without keys has none."""
    head = tl.program_id(0)
    own = head * SPLITS + tl.arange(0, SPLITS)
    dims = tl.arange(0, PADDED_DIM)
    own_lse = tl.load(lse + own)
    weights = tl.exp(own_lse - tl.max(own_lse, 0))
    own_parts = tl.load(parts + own[:, None] * DIM + dims[None, :], mask=dims[None, :] < DIM, other=0.0)
    tl.store(out + head * DIM + dims, tl.sum(own_parts * weights[:, None], 0) / tl.sum(weights, 0), mask=dims < DIM)
