import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhfjax.data.batching.buckets import Buckets, Extent
from rlhfjax.data.batching.collate import mismatched
from rlhfjax.data.batching.order import batch_rows, single_pass
from rlhfjax.data.reading.columns import DataOptions
from rlhfjax.data.tokenizing.cutting import Cutter
from rlhfjax.data.tokenizing.sequences import Sequence
from rlhfjax.data.tokenizing.table import prepare
from rlhfjax.runs.batches import Batches
from tests.tiny import make_encoder, tiny_tokenizer


def mismatch(pairs):
    return [tuple(s.tokens) for s in mismatched([Sequence(list(pair), [False, True]) for pair in pairs], Cutter(8, 0))]


@given(st.lists(st.integers(0, 3), min_size=2, max_size=9))
def test_every_prompt_gets_another_rows_completion_and_each_is_used_once(prompts):
    pairs = [(prompt, 10 + i) for i, prompt in enumerate(prompts)]
    result = mismatch(pairs)
    assert [prompt for prompt, _ in result] == prompts
    assert sorted(completion for _, completion in result) == [completion for _, completion in pairs]
    assert all(new != own for new, own in zip(result, pairs, strict=True))
    # A prompt that fills over half the batch cannot avoid all of its own completions.
    unavoidable = max(2 * max(map(prompts.count, prompts)) - len(prompts), 0)
    assert sum(pair in pairs for pair in result) == unavoidable


@pytest.mark.parametrize(
    "pairs", [[(1, 5), (2, 6), (3, 7)], [(1, 5), (1, 6), (2, 7), (2, 8)], [(1, 5), (2, 5), (3, 6), (4, 7)]]
)
def test_no_match_is_left_by_an_odd_batch_by_neighbours_or_by_equal_completions(pairs):
    assert not set(mismatch(pairs)) & set(pairs)


@given(st.integers(1, 20), st.integers(1, 9), st.integers(0, 3))
def test_each_epoch_and_each_evaluation_sees_every_row_once(rows, size, seed):
    stream = np.concatenate([batch_rows(rows, size, seed, step) for step in range(2 * rows)])
    assert sorted(stream[:rows]) == sorted(stream[rows : 2 * rows]) == list(range(rows))
    assert sorted(np.concatenate([batch[real] for batch, real in single_pass(rows, size)])) == list(range(rows))


def test_a_batch_beyond_the_sample_grows_only_what_it_overflows():
    assert Buckets([Extent(8, 640, 0)], 1000).fit(Extent(950, 1500, 5)) == Extent(1000, 2560, 8)


@pytest.mark.parametrize("groups", [1, 4])
def test_packing_keeps_each_batchs_rows_under_a_few_tight_shapes(groups):
    lengths = np.random.default_rng(0).lognormal(2, 0.6, (400, 2)).astype(int) + 1
    rows = [
        {"prompt": f"{i}" + " a" * p, "completion": " b" * c, "label": i % 3 == 0} for i, (p, c) in enumerate(lengths)
    ]
    encoder = make_encoder("kto", tiny_tokenizer(), 128, None, False)
    table = prepare(datasets.Dataset.from_list(rows), encoder, DataOptions())
    batches = Batches(table, encoder, 16, groups, 0, mismatch=True)
    shapes, real, capacity = set(), 0, 0
    for step in range(50):
        batch, wanted = batches.at(step), table.take(batch_rows(400, 16, 0, step))
        tokens, mask = np.asarray(batch.sequences.tokens), np.asarray(batch.sequences.mask)
        found = [([t[m].tolist()], label) for t, m, label in zip(tokens, mask, batch.labels.tolist(), strict=True)]
        assert sorted(found) == sorted(zip(wanted["tokens"], wanted["label"], strict=True))
        for side in (batch.sequences, batch.mismatched):
            assert np.reshape(side.mask, (groups, -1)).sum(-1).max() <= side.budget.tokens
            assert np.reshape(side.trained, (groups, -1)).sum(-1).max() <= side.budget.trained
        shapes.add((tokens.shape, batch.sequences.budget))
        real, capacity = real + mask.sum(), capacity + groups * batch.sequences.budget.tokens
    assert len(shapes) <= 3
    assert real / capacity > 0.7
