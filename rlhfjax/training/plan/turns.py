"""How often the loops of a run's programs turn when every row is full, which the compiler cannot know."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from rlhfjax.algorithms.packing import PackPlan, plan_packs
from rlhfjax.models import Policy
from rlhfjax.models.attention import blockwise, splash
from rlhfjax.models.attention.blocks import BlockMask
from rlhfjax.models.cache import columns_per_read, whole_blocks
from rlhfjax.models.generation.token_loop import admission
from rlhfjax.models.layout import Layout
from rlhfjax.models.scoring import chunk_shape
from rlhfjax.training.offline_settings import KTOSettings
from rlhfjax.training.online_settings import OnlineSettings
from rlhfjax.training.plan.needs import ModelCounts


def row_shards(mesh: Mesh) -> int:
    return mesh.size // mesh.shape["tensor"]


def waves(s: OnlineSettings) -> int:
    """Full rows end together, so they take the slots in turns."""
    return math.ceil(s.batch_size / (s.rollout_slots or s.batch_size))


def online_turns(s: OnlineSettings, policy: Policy, counts: ModelCounts, mesh: Mesh) -> dict[str, float]:
    """By the `jax.named_scope` directly around each loop. One under "epochs/" holds within that loop."""
    shards, prompt, response, group = row_shards(mesh), s.max_prompt_tokens, s.max_new_tokens, s.responses_a_prompt
    rows, minibatch, admissions = s.batch_size // shards, s.minibatch_size or s.batch_size, 1
    slots, prompts = rows, rows // math.gcd(group, rows)
    if s.rollout_slots and waves(s) > 1:
        slots = s.rollout_slots // shards
        _, admitted, prompts = admission(rows, group, slots)
        admissions = rows // admitted
    stored = np.minimum(np.arange(max(response - 1, 1)), counts.window)

    def blocks(filled: np.ndarray, columns: float, holders: int) -> float:
        block = columns_per_read(whole_blocks(int(columns)), holders * counts.token_bytes, counts.query_width)
        return np.ceil(filled / block).mean()

    turns = {
        "decode": (response - 1) * waves(s) / admissions,
        "drain": 0,
        "epochs": s.ppo_epochs * s.batch_size // minibatch,
        "attention_blocks": (prompt + response) / 2 / blockwise.BLOCK + 1,
    }
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        turns["prompt_blocks"] = blocks(np.clip(counts.window - 1 - stored, 0, prompt), prompt, prompts)
        turns["response_blocks"] = blocks(stored, min(response, counts.window), slots)
        for loop, (plan, _) in _pack_plans(s, policy, mesh).items():
            scope, chunk = f"{loop}/" if loop else "", chunk_shape(plan.shapes[-1].trained, policy.vocab_size)[1]
            turns[f"{scope}packs"] = plan.most_packs
            turns[f"{scope}logit_chunks"] = math.ceil(plan.full_rows * response / chunk)
    return {name: float(count) for name, count in turns.items()}


def _pack_plans(s: OnlineSettings, policy: Policy, mesh: Mesh) -> dict[str, tuple[PackPlan, int]]:
    """Those of the reference pass and of the loop "epochs", each with the number of rows that share a prompt."""
    plans, shards = {}, row_shards(mesh)
    for loop, size in (("", s.batch_size), ("epochs", s.minibatch_size or s.batch_size)):
        rows, microbatch = size // shards, (s.microbatch_size or size) // shards
        group = math.gcd(s.responses_a_prompt, rows) if size == s.batch_size else 1
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            plans[loop] = plan_packs(policy, rows, s.max_prompt_tokens, s.max_new_tokens, group, microbatch), group
    return plans


def packed_keys(s: OnlineSettings, policy: Policy, counts: ModelCounts, mesh: Mesh) -> dict[str, float]:
    """The keys that splash visits for a query, on average, from the mask of a pack of full rows."""
    found, window = {}, None if math.isinf(counts.window) else int(counts.window)
    for loop, (plan, group) in _pack_plans(s, policy, mesh).items():
        tokens, mask = (
            plan.shapes[-1].tokens,
            jnp.ones((plan.full_rows, s.max_prompt_tokens + s.max_new_tokens - 1), bool),
        )
        layout = Layout.packed(mask, tokens, s.max_prompt_tokens * (jnp.arange(plan.full_rows) % group > 0))
        block = splash.block_size(tokens)
        found[loop] = block * float(BlockMask.of(layout, block, window).partly_visible().sum(-1).mean())
    return found


def kto_turns(s: KTOSettings, policy: Policy, width: int, mesh: Mesh) -> dict[str, float]:
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        chunks = chunk_shape((s.microbatch_size or s.batch_size) // row_shards(mesh) * width, policy.vocab_size)[0]
    return {"logit_chunks": chunks, "attention_blocks": width / 2 / blockwise.BLOCK + 1}
