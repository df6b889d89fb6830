"""Turns an episode's turns into the sequences that are trained on."""

import dataclasses
import functools
import itertools

import numpy as np

from open_rl.model.tree import sorted_order
from open_rl.pictures.picture import NO_PICTURES, Pictures
from open_rl.types import LIKELIEST_IDS, LIKELIEST_LOGPROBS, Alternatives, Datum, Turn, joined, shared_length


def to_data(turns: list[Turn], episode: int = 0, pictures: Pictures = NO_PICTURES) -> list[Datum]:
    """Returns data in which each sampled token is a target exactly once, after the context that it was sampled in.

    A turn whose prompt begins with all of the turn before joins that turn's datum, and any other starts a new one:

        prompt [5, 6] sampled [7];  prompt [5, 6, 7, 2] sampled [8, 9];  prompt [5, 3] sampled [4]
        -> tokens [5, 6, 7, 2, 8], positions [1, 3, 4], targets [7, 8, 9]
        -> tokens [5, 3], positions [1], targets [4]
    """
    chains: list[list[Turn]] = []
    for turn in turns:
        if chains and turn.extends(chains[-1][-1]):
            chains[-1].append(turn)
        else:
            chains.append([turn])
    return [_datum(chain, episode, pictures) for chain in chains]


def _datum(chain: list[Turn], episode: int, pictures: Pictures) -> Datum:
    last = chain[-1]
    tokens = np.concatenate([last.prompt, last.completion.token_array[:-1]])
    indices = _indices(len(tokens).bit_length())
    positions = [indices[len(turn.prompt) - 1 :][: turn.completion.length] for turn in chain]
    targets = [turn.completion.token_array for turn in chain]
    logprobs = [turn.completion.logprob_array for turn in chain]
    inputs = {"sampler_logprobs": joined(logprobs)}
    sampling_mask, ids, their_logprobs = Alternatives.joined([turn.completion.alternatives for turn in chain])
    if ids is not None and their_logprobs is not None:
        inputs |= {LIKELIEST_IDS: ids, LIKELIEST_LOGPROBS: their_logprobs}
    routing = _routing(chain)
    return Datum(tokens, joined(positions), joined(targets), inputs, episode, sampling_mask, pictures, routing)


def _routing(chain: list[Turn]) -> np.ndarray | None:
    """Each token keeps the experts that it had when it was first read."""
    parts = []
    known = 0
    for turn in chain:
        new = len(turn.prompt) + turn.completion.length - 1 - known
        routing = turn.completion.routing
        if routing is None or len(routing) < new:
            return None
        parts.append(routing[len(routing) - new :])
        known += new
    return joined(parts)


def with_one_routing(data: list[Datum]) -> list[Datum]:
    """Gives a prefix that several data share the same routing in all, so that no split into rows changes the result."""
    data = list(data)
    routed = [index for index, datum in enumerate(data) if datum.routing is not None]
    order = [routed[place] for place in sorted_order([data[index].tokens for index in routed])]
    for before, index in itertools.pairwise(order):
        first, own = data[before].routing, data[index].routing
        assert first is not None and own is not None
        shared = shared_length(data[before].tokens, data[index].tokens)
        if not np.array_equal(first[:shared], own[:shared]):
            data[index] = dataclasses.replace(data[index], routing=np.concatenate([first[:shared], own[shared:]]))
    return data


@functools.cache
def _indices(bits: int) -> np.ndarray:
    """Positions are slices of this, so they take no memory of their own."""
    return np.arange(2**bits, dtype=np.int32)
