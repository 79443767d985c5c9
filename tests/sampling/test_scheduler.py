"""Continuous batching against plain passes: whatever the slots, the layout and the tools' delays, the same episodes."""

import threading
from concurrent.futures import Future
from functools import cache

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax

from rlhfjax.errors import UserError
from rlhfjax.learning.rollouts import to_rollout
from rlhfjax.models import Sampling, generate, place_weights
from rlhfjax.parallel import make_mesh
from rlhfjax.sampling import scheduler
from rlhfjax.sampling.lanes import Observation, Request
from rlhfjax.sampling.sampler import Sampler
from rlhfjax.sampling.slots import Weights
from rlhfjax.sampling.trajectories import padded_prompts
from tests.tiny import as_for_long_rows, full_logits, loaded, plain_policy, windowed_llama

ROWS, GROUP, WIDTH, T = 16, 4, 5, 19
SAMPLING = Sampling(max_new_tokens=T, stop_tokens=tuple(range(40)))
KEYS = np.asarray(jax.random.split(jax.random.PRNGKey(0), ROWS))
PROMPTS = [list(range(50 + row // GROUP, 52 + row // GROUP * 2)) for row in range(ROWS)]


class Tool:
    """Its answer depends on the turn. It comes after `delay()` seconds."""

    def __init__(self, delay=lambda: 0):
        self.delay = delay

    def end_turn(self, response):
        future = Future()
        threading.Timer(self.delay(), lambda: future.cancelled() or future.set_result(response)).start()
        return future

    def observe(self, response):
        tokens = [100 + response[-1] % 7] * (response[-1] % 8)
        start = len(response) + len(tokens)
        return Observation(tokens, min(start + 3, T)) if start < T and response[-1] % 5 else None


@pytest.fixture(autouse=True)
def short_reads(monkeypatch):
    monkeypatch.setitem(scheduler.EXTEND_SHAPES, "cpu", ((3, 2), (1, 4)))


def episodes(policy, params, slots=None, mesh=None, tools=None, **options):
    requests = list(map(Request, PROMPTS, KEYS, [3] * ROWS, tools or [Tool()] * ROWS))
    return Sampler(policy, SAMPLING, mesh, slots, **options).sample(Weights(params), requests, WIDTH, GROUP)


@cache
def with_a_slot_each():
    return episodes(*windowed_llama())


def assert_same(found, expected, atol):
    for one, other in zip(found, expected, strict=True):
        assert_array_equal(one.response.tokens, other.response.tokens)
        assert_allclose(one.response.logprobs, other.response.logprobs, atol=atol, rtol=0)


def assert_scored_as_a_plain_pass(trajectories, policy, params):
    for prompt, _, response, *_ in trajectories:
        logits = full_logits(policy, params, [*prompt, *response.tokens], len(prompt))[len(prompt) - 1 : -1]
        expected = log_softmax(logits, -1)[np.arange(len(logits)), response.tokens]
        assert_allclose(response.logprobs, expected * response.mask, atol=2e-5)


def late():
    return [Tool(lambda: np.random.default_rng().random() / 20)] * ROWS


def test_episodes_are_those_of_a_plain_pass():
    found = with_a_slot_each()
    assert_scored_as_a_plain_pass(found, *windowed_llama())
    assert len({len(x.response.tokens) for x in found}) > 4 and max((~x.response.mask).sum() for x in found) > 8


@pytest.mark.parametrize("slots", [None, 1, 4, 9])
def test_neither_slots_nor_delays_change_an_episode_and_delays_not_even_its_rounding(slots):
    found = episodes(*windowed_llama(), slots)
    assert_same(found, with_a_slot_each(), atol=2e-5)
    assert_same(episodes(*windowed_llama(), slots, tools=late()), found, atol=0)


@pytest.mark.parametrize("layout", ["data=4", pytest.param("fsdp=2,tensor=2", marks=pytest.mark.slow)])
def test_a_mesh_plays_the_same_episodes(layout):
    (policy, params), mesh = windowed_llama(), make_mesh(layout)
    assert_same(episodes(policy, place_weights(params, mesh), 4, mesh, late()), with_a_slot_each(), atol=2e-5)


def test_a_model_with_a_cache_of_its_own_plays_them_too():
    policy, params = windowed_llama()
    assert_same(episodes(plain_policy(policy), params, 4, tools=late()), with_a_slot_each(), atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["t5", "gpt2", "qwen3_moe"])
def test_other_families(family, tiny_family):
    policy, params = loaded(tiny_family(family))
    assert_scored_as_a_plain_pass(episodes(policy, params, 4, tools=late()), policy, params)


def test_a_sequence_that_waits_gives_its_slot_to_the_next():
    """No tool answers until every episode has asked, which two slots could never reach by waiting."""
    asked = []

    class Together(Tool):
        def end_turn(self, response):
            if len(asked) == ROWS:
                return super().end_turn(response)
            asked.append((Future(), response))
            future = asked[-1][0]
            for waiting, own in asked if len(asked) == ROWS else ():
                waiting.set_result(own)
            return future

    assert_same(episodes(*windowed_llama(), 4, tools=[Together()] * ROWS), with_a_slot_each(), atol=2e-5)


def test_without_memory_to_swap_into_a_sequence_keeps_its_slot():
    assert_same(episodes(*windowed_llama(), 4, tools=late(), swap_bytes=0), with_a_slot_each(), atol=2e-5)


def test_an_error_stops_the_schedule_and_cancels_what_waits():
    never = Future()

    class Hangs(Tool):
        def end_turn(self, response):
            return never

    class Fails(Tool):
        def observe(self, response):
            raise UserError("not a reward")

    with pytest.raises(UserError, match="not a reward"):
        episodes(*windowed_llama(), tools=[Hangs(), Fails(), *[Tool()] * (ROWS - 2)])
    assert never.cancelled()


@pytest.mark.parametrize("slots", [None, 5])
def test_single_responses_are_those_of_generate_and_each_prompt_is_computed_once(slots, own_programs):
    (policy, params), limits, prefilled = windowed_llama(), np.arange(ROWS) * 5 % T + 1, []
    sampling = Sampling(max_new_tokens=T, stop_tokens=tuple(range(20)), top_k=200)
    sampler = Sampler(policy, sampling, None, slots)
    prefill = sampler.programs.prefill
    sampler.programs.prefill = lambda *given: prefilled.append(len(given[2].tokens)) or prefill(*given)
    with as_for_long_rows():
        found = sampler.sample(Weights(params), list(map(Request, PROMPTS, KEYS, limits)), WIDTH, GROUP)
    rollout = to_rollout(found, WIDTH, T, policy.vocab_size)
    expected = generate(policy, params, KEYS, padded_prompts(PROMPTS, WIDTH).replace(limits=limits), sampling)
    for name in ("tokens", "lengths", "ended", "mask", "kept"):
        assert_array_equal(getattr(rollout, name), getattr(expected, name))
    assert_allclose(rollout.logprobs, expected.logprobs, atol=2e-5)
    assert sum(prefilled) == ROWS // GROUP


def test_a_trajectory_is_sized_by_its_tokens():
    for trajectory in with_a_slot_each():
        assert sum(x.nbytes for x in jax.tree.leaves(trajectory.response)) == 13 * len(trajectory.response.tokens)


def test_with_top_k_it_holds_only_the_ids_in_play():
    policy, params = windowed_llama()
    requests = list(map(Request, PROMPTS, KEYS, [3] * ROWS, [Tool()] * ROWS))
    found = Sampler(policy, Sampling(max_new_tokens=T, top_k=2)).sample(Weights(params), requests, WIDTH)
    assert all(len(x.response.kept) <= 2 * x.response.mask.sum() for x in found)
    rollout = to_rollout(found, WIDTH, T, policy.vocab_size)
    allowed = np.unpackbits(np.asarray(rollout.kept), -1)
    assert_array_equal(allowed.sum(-1), 2 * rollout.mask)
    assert_array_equal(np.take_along_axis(allowed, rollout.tokens[..., None], -1)[..., 0], rollout.mask)


def test_a_turn_that_cannot_end_where_it_should_is_refused():
    class Backwards(Tool):
        def observe(self, response):
            return Observation([5], len(response))

    policy, params = windowed_llama()
    with pytest.raises(UserError, match=f"from token 0 cannot end at {T + 1}"):
        Sampler(policy, SAMPLING).sample(Weights(params), [Request([1], KEYS[0], T + 1)], WIDTH)
    with pytest.raises(UserError, match="cannot end at"):
        episodes(policy, params, tools=[Backwards()] * ROWS)
