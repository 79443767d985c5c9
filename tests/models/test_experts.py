"""The dispatch to experts against a loop over tokens, and the cache and sections of layers that differ."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from rlhfjax.hub import load_policy
from rlhfjax.models.experts import products
from rlhfjax.models.experts.dispatch import Experts, capacity_for, mixture
from rlhfjax.models.experts.router import Choices
from rlhfjax.models.networks.stacks import sections_of
from rlhfjax.parallel import make_mesh
from rlhfjax.parallel.mesh import jit_on
from rlhfjax.parallel.shards import by_shard
from rlhfjax.plan.counts import count_flops
from rlhfjax.plan.schedule import Program

RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "experts_gate_up": {"kernel": RANDOM.normal(size=(4, 6, 10)).astype(np.float32)},
    "experts_down": {"kernel": RANDOM.normal(size=(4, 5, 6)).astype(np.float32)},
}
X, GATES = RANDOM.normal(size=(32, 6)).astype(np.float32), RANDOM.random((32, 2)).astype(np.float32)


def token_by_token(weights, x, gates, chosen):
    gate, up = jnp.split(jnp.einsum("td,tkdi->tki", x, weights["experts_gate_up"]["kernel"][chosen]), 2, -1)
    return jnp.einsum("tk,tki,tkid->td", gates, jnp.tanh(gate) * up, weights["experts_down"]["kernel"][chosen])


def dispatched(weights, x, gates, chosen):
    def on_shard(weights, rows):
        return mixture(Experts(4, jnp.tanh), weights, rows[0], Choices(*rows[1:], None))

    return by_shard(on_shard, weights, (x, chosen, gates))


@pytest.mark.parametrize(("layout", "platform"), [(None, "cpu"), (None, "tpu"), ("expert=2,tensor=2", "cpu")])
def test_no_token_is_dropped_even_if_all_choose_one_devices_experts(layout, platform, monkeypatch):
    monkeypatch.setattr(products, "platform", lambda: platform)  # a TPU takes ragged_dot
    assert capacity_for(64, 1 / 4) < 32

    def results(function, layout=None):
        def with_gradients(chosen):
            out, backward = jax.vjp(lambda *x: function(*x, chosen), jax.tree.map(jnp.asarray, WEIGHTS), X, GATES)
            return out, backward(jnp.cos(out))

        if layout is None:
            return jax.jit(with_gradients)
        mesh = make_mesh(layout)
        return jit_on(with_gradients, mesh, out_shardings=jax.NamedSharding(mesh, jax.P()))

    ours, plain = results(dispatched, layout), results(token_by_token)
    for chosen in (RANDOM.random((32, 4)).argsort()[:, :2], np.tile([3, 2], (32, 1))):
        jax.tree.map(lambda x, y: assert_allclose(x, y, atol=2e-4), ours(chosen), plain(chosen))


def test_bfloat16_on_both_axes_that_share_experts():
    def loss(function, x):
        return (
            function(jax.tree.map(jnp.asarray, WEIGHTS), x, GATES, np.tile([3, 0], (32, 1))).astype(jnp.float32).sum()
        )

    mesh, x = make_mesh("expert=2,tensor=2"), X.astype(jnp.bfloat16)
    ours = jit_on(jax.grad(partial(loss, dispatched)), mesh, out_shardings=jax.NamedSharding(mesh, jax.P()))(x)
    plain = jax.grad(partial(loss, token_by_token))(x.astype(np.float32))
    assert np.linalg.norm(ours.astype(np.float32) - plain) < 0.03 * np.linalg.norm(plain)


@pytest.mark.parametrize("experts", [4, 32])
def test_the_flops_are_those_of_the_chosen_experts(experts):
    rows, sizes, tile = 256, np.full(experts, 256 // experts), 8
    turns = []
    products._over_tiles(
        lambda *_: jax.debug.callback(turns.append, 1) or 0, 0, jnp.array(sizes), tile
    ).block_until_ready()
    product = jax.jit(products.grouped_product, static_argnums=3)
    compiled = product.lower(jnp.ones((rows, 16)), jnp.ones((experts, 16, 24)), sizes, tile).compile()
    assert count_flops(Program(compiled.as_text(), {"expert_tiles": len(turns)})) == 2 * rows * 16 * 24


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=24))
def test_sections_run_every_layer_once_in_order(kinds):
    order = [
        (layer, stack.kind)
        for stacks, repeats in sections_of(kinds)
        for repeat in range(repeats)
        for stack in stacks
        for layer in np.reshape(stack.layers, (repeats, -1))[repeat]
    ]
    assert order == list(enumerate(kinds))


def test_gemma_3_27b_compiles_three_blocks():
    sections = sections_of("sssssf" * 10 + "ss")
    assert [[len(stack.layers) for stack in section.stacks] for section in sections] == [[50, 10], [2]]


def test_a_sliding_layers_cache_holds_only_its_window(tiny_family):
    model, params = load_policy(tiny_family("gemma3_text"))
    tokens = np.ones((2, 20), int)
    cache = jax.eval_shape(lambda: model.network.prefill(params, tokens, tokens > 0, 30))[1]
    assert [(x.prompt[0].shape[2], x.response[0].shape[2]) for x in cache.layers] == [(4, 4), (20, 30)]
