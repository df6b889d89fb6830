import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig

from open_rl.learner.learner import shares_by_rank
from open_rl.learner.packer import CostModel, Packer
from open_rl.types import Datum
from tests import tiny
from tests.support import load_reference

COSTS = CostModel(per_token=10, per_key=1, windows=(None, 3))
sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12).map(np.array), min_size=1, max_size=20)


def prefixes_of(members):
    return {tuple(sequence[: end + 1]) for sequence in members for end in range(len(sequence))}


@settings(deadline=None, derandomize=True, database=None)
@given(sequences, st.integers(1, 40), st.integers(1, 4))
def test_every_sequence_is_in_one_row_whose_size_and_cost_are_its_trees(sequences, row_tokens, ranks):
    packer = Packer(row_tokens, ranks, COSTS)
    for row in packer.pack(sequences):
        prefixes = prefixes_of(sequences[index] for index in row.members)
        assert row.tokens == len(prefixes) and (row.tokens <= row_tokens or len(row.members) == 1)
        assert row.cost == sum(10 + len(prefix) + min(len(prefix), 3) for prefix in prefixes)
    dealt = packer.deal(sequences)
    assert len(dealt) == ranks and len({len(rows) for rows in dealt}) == 1
    assert sorted(index for rows in dealt for row in rows for index in row) == list(range(len(sequences)))


def test_a_long_sequence_weighs_more_than_as_many_tokens_of_short_ones():
    """Its 100 tokens cost 6,050, and the 300 of the short ones 4,650. By tokens, it would get company."""
    sequences = [np.zeros(100, int), *(np.full(10, token) for token in range(1, 31))]
    assert Packer(400, 2, CostModel(10, 1, (None,))).deal(sequences) == [[[0]], [list(range(1, 31))]]
    assert len(Packer(400, 2).deal(sequences)[0][0]) > 1


def test_the_cost_of_a_token_is_the_weights_that_it_is_multiplied_by(tiny_model):
    model = load_reference(tiny_model("olmo3"))
    matrices = sum(module.weight.numel() for module in model.modules() if type(module).__name__ == "Linear")
    assert CostModel.of(model.config) == CostModel(matrices, 2 * 4 * 8, (5, None))


@pytest.mark.parametrize("ranks_per_row", [1, 2])
def test_a_rank_is_sent_only_its_own_data(ranks_per_row):
    data = [Datum.of([number], [1, 2, 3]) for number in range(64)]
    costs = CostModel.of(AutoConfig.for_model("llama", **tiny.SHAPE))
    shares = shares_by_rank(data, Packer(6, 8, costs), ranks_per_row)
    indices = [sorted(index for row in share for index in row) for share in shares]
    assert [len(own) for own in indices] == [8] * 8 * ranks_per_row
    assert sorted(index for own in indices[::ranks_per_row] for index in own) == list(range(64))
    assert indices[::ranks_per_row] == indices[ranks_per_row - 1 :: ranks_per_row]
