"""The plan's counts of small programs that the real compiler made, against sums done by hand."""

import jax
import jax.numpy as jnp
import pytest

from rlhfjax.parallel import make_mesh
from rlhfjax.plan.chips import CHIPS
from rlhfjax.plan.costs import price
from rlhfjax.plan.counts import count_flops
from rlhfjax.plan.pods import pod
from rlhfjax.plan.schedule import Program


def compiled(function, *shapes, **options):
    card = jax.NamedSharding(make_mesh("data=1", pod("h100:1")[0]), jax.P())
    arguments = (jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=card) for shape in shapes)
    return jax.jit(function).lower(*arguments).compile(options).as_text()


@pytest.mark.parametrize("library", ["__triton", "__cublas"])
def test_a_product(library):
    text = compiled(jnp.matmul, (4, 2048, 64), (4, 64, 1024), xla_gpu_enable_triton_gemm=library == "__triton")
    (cost,) = price(Program(text, {}), CHIPS["h100"])
    assert library in cost.execution.op.text and count_flops(Program(text, {})) == 2 * 4 * 2048 * 64 * 1024
    assert (cost.hbm_bytes, cost.launches) == (2 * 4 * (2048 * 64 + 64 * 1024 + 2048 * 1024), 1)


def test_cudnn_in_a_token_loop_is_charged_its_live_columns():
    def decode(queries, keys, values):
        def token(now):
            length, queries = now
            lengths = {"query_seq_lengths": jnp.ones(8, int), "key_value_seq_lengths": jnp.full(8, length)}
            with jax.named_scope("response"):
                return length + 1, jax.nn.dot_product_attention(
                    queries, keys, values, **lengths, implementation="cudnn"
                )

        with jax.named_scope("decode"):
            return jax.lax.while_loop(lambda now: now[1].sum() < 1, token, (0, queries))

    text = compiled(decode, (8, 1, 4, 64), (8, 256, 2, 64), (8, 256, 2, 64))
    costs = price(Program(text, {"decode": 100}, response_tokens=100), CHIPS["h100"])
    (attention,) = (x for x in costs if x.basis == "attention")
    columns, queries_and_results, lengths = sum(range(100)), 2 * 8 * 4 * 64 * 2, 2 * 8 * 4
    assert attention.hbm_bytes == pytest.approx(columns * 2 * 8 * 2 * 64 * 2 + 100 * (queries_and_results + lengths))
    assert sum(x.host_waits for x in costs) == 101
