"""How often the loops of a run's programs turn when every row is full, which the compiler cannot know."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import binom
from jax.sharding import Mesh

from rlhfjax.core.protocols import Router
from rlhfjax.learning.packing import PackPlan
from rlhfjax.learning.passes import Passes
from rlhfjax.models.attention import blockwise, splash
from rlhfjax.models.attention.blocks import BlockMask
from rlhfjax.models.attention.cached import block_loop
from rlhfjax.models.attention.rows import rows_at_once
from rlhfjax.models.cache import columns_per_read, whole_blocks
from rlhfjax.models.experts.products import tile_size
from rlhfjax.models.layout import Layout
from rlhfjax.models.networks.stacks import LayerKind
from rlhfjax.models.scoring import chunk_shape
from rlhfjax.plan.needs import ModelCounts
from rlhfjax.recipes.online import OnlineSettings
from rlhfjax.sampling.slots import Capacity


def row_shards(mesh: Mesh) -> int:
    return mesh.size // mesh.shape["tensor"]


def online_turns(
    s: OnlineSettings, passes: Passes, counts: ModelCounts, mesh: Mesh, capacity: Capacity
) -> dict[str, float]:
    """By the `jax.named_scope` directly around each loop. One under "epochs/" holds within that loop."""
    prompt, response, minibatch = s.prompt_limit, s.max_new_tokens, s.minibatch_size or s.batch_size
    slots, prompts, _, prefilled = capacity

    def blocks(kind: LayerKind, filled: np.ndarray, columns: int, holders: int) -> float:
        columns, column_bytes = min(columns, kind.window or columns), holders * counts.token_bytes(kind)
        return np.ceil(filled / columns_per_read(whole_blocks(columns), column_bytes, counts.query_width(kind))).mean()

    turns = {
        "epochs": s.ppo_epochs * s.batch_size // minibatch,
        "attention_blocks": (prompt + response) / 2 / blockwise.BLOCK + 1,
    }
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        for kind in set(counts.kinds):
            window = kind.window or prompt + response
            stored = np.minimum(np.arange(response), window)
            seen = np.clip(window - 1 - stored, 0, prompt)
            turns[block_loop("prompt", kind.window)] = blocks(kind, seen, prompt, prompts)
            turns[block_loop("response", kind.window)] = blocks(kind, stored, response, slots)
        turns |= expert_turns(counts.router, mesh, prefilled * prompt) | expert_turns(
            counts.router, mesh, slots, "decode/"
        )
        for loop, (plan, _) in _pack_plans(s, passes, mesh).items():
            scope, chunk = f"{loop}/" if loop else "", chunk_shape(plan.shapes[-1].trained, passes.policy.vocab_size)[1]
            turns[f"{scope}packs"] = plan.most_packs
            turns[f"{scope}attention_rows"] = _later_grids(plan, prompt + response - 1)
            turns[f"{scope}logit_chunks"] = math.ceil(plan.full_rows * response / chunk)
            turns |= expert_turns(counts.router, mesh, plan.shapes[-1].tokens, scope or "packs/")
        stride = passes.exact_kl_stride(s.batch_size, response)
        exact = passes.plan(prompt, response, s.batch_size, True, stride)
        turns["exact_packs"] = math.ceil(exact.most_packs / stride)
        turns["exact_packs/attention_rows"] = _later_grids(exact, prompt + response - 1)
        turns["exact_packs/logit_chunks"] = chunk_shape(exact.full_rows * response, passes.policy.vocab_size)[0]
        turns |= expert_turns(counts.router, mesh, exact.shapes[-1].tokens, "exact_packs/")
    return {name: float(count) for name, count in turns.items()}


def _later_grids(plan: PackPlan, width: int) -> int:
    """A GPU attends to some of a pack's rows at a time, and to the first of them outside its loop."""
    rows, tokens = plan.shapes[-1].rows, plan.shapes[-1].tokens
    layout = jax.eval_shape(lambda: Layout.packed(jnp.ones((rows, width), bool), tokens, jnp.zeros(rows, int)))
    return math.ceil(plan.full_rows / rows_at_once(layout)) - 1


def expert_turns(router: Router | None, mesh: Mesh, own_tokens: int, scope: str = "") -> dict[str, float]:
    """If every expert is as likely as any other. Each one's rows then follow a binomial distribution."""
    if router is None:
        return {}
    tokens, share = own_tokens * mesh.shape.get("expert", 1), router.chosen / router.experts
    tile, own = tile_size(tokens * share), router.experts // (mesh.shape.get("expert", 1) * mesh.shape["tensor"])
    rows = np.arange(tokens + 1)
    tiles = np.ceil(rows / tile) @ np.asarray(binom.pmf(rows, tokens, share), float)
    return {f"{scope}expert_tiles": own * float(tiles), "expert_overflow": 0}


def _pack_plans(s: OnlineSettings, passes: Passes, mesh: Mesh) -> dict[str, tuple[PackPlan, int]]:
    """The plans of the reference pass and of the loop "epochs", each with the number of rows that share a prompt."""
    plans, shards = {}, row_shards(mesh)
    for loop, size in (("", s.batch_size), ("epochs", s.minibatch_size or s.batch_size)):
        is_whole = size == s.batch_size
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            plan = passes.plan(s.prompt_limit, s.max_new_tokens, size, is_whole)
        plans[loop] = plan, math.gcd(s.responses_per_prompt, size // shards) if is_whole else 1
    return plans


def packed_keys(s: OnlineSettings, passes: Passes, counts: ModelCounts, mesh: Mesh) -> dict[str, float]:
    """The keys that splash visits for a query, on average, from the mask of a pack of full rows."""
    found, windows = {}, [kind.window for kind in counts.kinds]
    for loop, (plan, group) in _pack_plans(s, passes, mesh).items():
        tokens, mask = (
            plan.shapes[-1].tokens,
            jnp.ones((plan.full_rows, s.prompt_limit + s.max_new_tokens - 1), bool),
        )
        layout = Layout.packed(mask, tokens, s.prompt_limit * (jnp.arange(plan.full_rows) % group > 0))
        block = splash.block_size(tokens)
        seen = {window: BlockMask.of(layout, block, window).partly_visible().sum(-1).mean() for window in set(windows)}
        found[loop] = block * float(np.mean([seen[window] for window in windows]))
    return found


def offline_turns(sequences: int, width: int, vocab_size: int, router: Router | None, mesh: Mesh) -> dict[str, float]:
    tokens = sequences // row_shards(mesh) * width
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        turns = expert_turns(router, mesh, tokens) | {"logit_chunks": chunk_shape(tokens, vocab_size)[0]}
    return turns | {"attention_blocks": width / 2 / blockwise.BLOCK + 1, "attention_rows": 0}
