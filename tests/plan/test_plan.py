"""Plans for CPU devices. Those for a real TPU compiler are in tests/tpu."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlhfjax.cli import main
from rlhfjax.cli.plan_table import estimate_lines
from rlhfjax.errors import UserError
from rlhfjax.parallel import make_mesh
from rlhfjax.plan import measure
from rlhfjax.plan.chips import Chip
from rlhfjax.plan.costs import HOP_LATENCY, price, total_seconds
from rlhfjax.plan.counts import count_collectives, count_flops
from rlhfjax.plan.estimates import estimate
from rlhfjax.plan.measure import make_plan
from rlhfjax.plan.needs import DecodeNeeds, UpdateNeeds
from rlhfjax.plan.programs import make_programs
from rlhfjax.plan.schedule import Program
from rlhfjax.training import GRPOSettings, PPOSettings

CHIP = Chip("toy", flops=1e6, hbm_bandwidth=1e3, clock=10, link_bandwidth=100)
UPDATE = UpdateNeeds(flops=4e6, shared_flops=2e6)
DECODE = DecodeNeeds(
    steps=5, weight_bytes=1000, live_cache_bytes=600, unshared_live_cache_bytes=2200, cache_bytes=800, layers=2
)
HLO = """HloModule toy, num_partitions=8

%update_row (p: f32[8,100], q: f32[1,100], r: s32[]) -> f32[8,100] {
  %p = f32[8,100]{1,0} parameter(0)
  %q = f32[1,100]{1,0} parameter(1)
  %r = s32[] parameter(2)
  %view = f32[8,100]{1,0} bitcast(%p)
  %old = f32[1,100]{1,0} dynamic-slice(%view, %r, %r)
  %new = f32[1,100]{1,0} add(%old, %q)
  ROOT %updated = f32[8,100]{1,0} dynamic-update-slice(%p, %new, %r, %r)
}

%sorting (p: f32[8,100]) -> f32[8,100] {
  %p = f32[8,100]{1,0:S(1)} parameter(0)
  ROOT %sorted = f32[8,100]{1,0:S(1)} sort(%p), dimensions={1}
}

%slow (p: f32[8,100]) -> f32[8,100] {
  %p = f32[8,100]{1,0:S(1)} parameter(0)
  ROOT %sine = f32[8,100]{1,0:S(1)} sine(%p), backend_config={"estimated_cycles":"70"}
}

%condition (state: (s32[], s32[])) -> pred[] {
  %state = (s32[], s32[]) parameter(0)
  %i = s32[]{:S(2)} get-tuple-element(%state), index=0
  %bound = s32[]{:S(2)} get-tuple-element(%state), index=1
  ROOT %test = pred[]{:S(2)} compare(%i, %bound), direction=LT
}

%body (state: (s32[], s32[])) -> (s32[], s32[]) {
  %state = (s32[], s32[]) parameter(0)
  %i = s32[]{:S(2)} get-tuple-element(%state), index=0
  %bound = s32[]{:S(2)} get-tuple-element(%state), index=1
  %two = s32[]{:S(2)} constant(2)
  %next = s32[]{:S(2)} add(%i, %two)
  %cache = f32[8,100]{1,0} constant({...})
  %row = f32[1,100]{1,0} constant({...})
  %near = f32[8,100]{1,0:T(8,128)S(1)} constant({...})
  BODY
  ROOT %result = (s32[], s32[]) tuple(%next, %bound)
}

ENTRY %main (unknown: s32[]) -> (s32[], s32[]) {
  %unknown = s32[] parameter(0)
  %three = s32[] constant(3)
  %ten = s32[] constant(10)
  %start = (s32[], s32[]) tuple(LIMITS)
  ROOT %loop = (s32[], s32[]) while(%start), condition=%condition, body=%body, metadata={op_name="jit(f)/SCOPE/while"}
}
"""
COPY = "%x = f32[8,100]{0,1} copy(%cache)"
IN_PLACE = "%x = f32[8,100]{1,0} fusion(%cache, %row, %i), kind=kLoop, calls=%update_row"
BRANCHES = "%x = f32[8,100]{1,0:S(1)} conditional(%i, %near, %near), branch_computations={%sorting, %slow}"


def loop(body, scope="decode", limits="%three, %unknown", turns=1, calls=1):
    text = HLO.replace("BODY", body).replace("SCOPE", scope).replace("LIMITS", limits)
    return Program(text, {"decode": turns, "epochs": turns}, calls=calls)


def seconds(body):
    return total_seconds(price(loop(body), CHIP))


def decode_step(body):
    return estimate({"rollout": loop(body, turns=5)}, DECODE, UPDATE, CHIP, 1)["decode"]


@pytest.mark.parametrize(
    ("body", "moved", "copied"),
    [
        ("%x = f32[2,100]{1,0} dynamic-slice(%cache, %i, %i)", 800 + 800, 800),
        ("%x = f32[2,100]{1,0:S(1)} slice(%cache), slice={[0:2], [0:100]}", 800, 0),
        ("%x = f32[8,100]{1,0} dynamic-update-slice(%cache, %row, %i, %i)", 400 + 400, 400),
        (IN_PLACE, 400 + 400 + 400, 400),
        (COPY, 3200 + 3200, 3200),
        ("%x = bf16[8,100]{1,0} convert(%near)", 1600, 1600),
        ("%x = (f32[8,100]{1,0:S(1)}, f32[8,100]{1,0}, u32[]{:S(2)}) copy-start(%cache)", 3200, 0),
        ("%x = (f32[8,100]{1,0}, f32[8,100]{1,0}, u32[]{:S(2)}) copy-start(%cache)", 6400, 3200),
        ("%x = f32[8,8]{1,0} dot(%cache, %near), lhs_contracting_dims={1}", 3200 + 256, 0),
    ],
)
def test_a_decode_step_has_the_bytes_that_it_moves_and_its_largest_copy(body, moved, copied):
    found = decode_step(body)
    assert (found["hbm_bytes"], found["largest_copy_bytes"], found["widest_sort"]) == (moved, copied, 0)
    assert (found["bytes_ratio"], found["bytes_ratio_unshared"]) == (moved / 1600, moved / 3200)


def test_the_slower_branch_is_priced_and_a_sort_is_found_in_either():
    found = decode_step(BRANCHES)
    assert (found["seconds"], found["widest_sort"]) == (7, 100)


def test_a_body_takes_the_longest_of_its_core_hbm_and_link_times():
    prefetch = "%a = (f32[8,100]{1,0:S(1)}, f32[8,100]{1,0}) copy-start(%cache)\n  "
    send = "%b = (f32[8,100]{1,0}, f32[8,100]{1,0}) collective-permute-start(%cache)\n  "
    assert seconds(prefetch) == 3.2
    assert seconds(prefetch + BRANCHES) == 7
    assert seconds(prefetch + send + BRANCHES) == pytest.approx(HOP_LATENCY + 3200 / 200)


@pytest.mark.parametrize(
    ("groups", "size"),
    [
        ("{{0,1},{2,3},{4,5},{6,7}}", 2),
        ("{}", 8),
        ("[2,4]<=[4,2]T(1,0)", 4),
        ("mesh['a'=2,'b'=4] {'a','b'}", 8),
        ("mesh['a'=2,'b'=4], device_ids=([4,2]T(1,0)) {'b'}", 4),
        ("mesh['a'=2,'b'=4] {'b':(2)2}", 2),
    ],
)
def test_collectives_are_rings_over_their_groups(groups, size):
    for kind, laps, whole in (("all-gather", 1, 400), ("all-reduce", 2, 400), ("reduce-scatter", 1, 400 * size)):
        body = f"%x = f32[1,100]{{1,0}} {kind}(%row), replica_groups={groups}, dimensions={{0}}"
        assert seconds(body) == pytest.approx(laps * (HOP_LATENCY * size / 2 + whole * (size - 1) / size / 200), 1e-9)
        assert count_collectives(loop(body, turns=3)) == {f"{kind} while decoding": {"calls": 3, "bytes": 1200}}


def test_splash_is_priced_by_its_blocks_and_another_kernel_is_reported():
    body = "%q = bf16[2,1024,128]{2,1,0:S(1)} constant({...})\n  "
    body += '%NAME = bf16[2,1024,128]{2,1,0:S(1)} custom-call(%q), a={\n"b"\n}}, custom_call_target="tpu_custom_call"'
    three_blocks_of_four = 2 * 2 * (2 * 1024 * 1024 * 128) * 3 / 4
    assert seconds(body.replace("NAME", "splash_mha_fwd")) == pytest.approx(three_blocks_of_four / 0.4e6)
    assert estimate({"rollout": loop(body)}, DECODE, UPDATE, CHIP, 1)["underpriced_ops"] == ["rollout: NAME"]


@pytest.mark.parametrize("scope", ["decode", "transpose(jvp(decode))", "shard_map/vmap(decode)", "decode/checkpoint"])
@pytest.mark.parametrize("turns", [0, 2.5])
def test_an_open_loop_is_known_by_its_scope(scope, turns):
    assert sum(x.hbm_bytes for x in price(loop(COPY, scope, turns=turns), CHIP)) == turns * 6400


@pytest.mark.parametrize("scope", ["layers", "decode"])
def test_a_constant_trip_count_is_read_with_its_start_and_stride(scope):
    executions = loop(COPY, scope, "%three, %ten").executions()
    assert [x.times for x in executions if x.op.name == "x"] == [len(range(3, 10, 2))]


@pytest.mark.parametrize("limits", ["%three, %unknown", "%unknown, %ten"])
@pytest.mark.parametrize("scope", ["search", "decode/search", "decode/while/body", "jit(decode)"])
def test_a_loop_with_an_unknown_trip_count_is_refused(scope, limits):
    with pytest.raises(UserError, match="how often") as error:
        loop(COPY, scope, limits).executions()
    assert f"{scope}/while" in str(error.value)


@pytest.mark.parametrize(("phase", "name"), [("rollout", "decode"), ("step", "epochs")])
@pytest.mark.parametrize("turns", [1, 5])
def test_a_missing_token_loop_or_epoch_loop_is_refused(phase, name, turns):
    with pytest.raises(UserError, match=f"no while loop .*{name}"):
        estimate({phase: loop(COPY, "renamed", "%three, %ten", turns)}, DECODE, UPDATE, CHIP, 1)


def test_an_inlined_epoch_is_known_by_the_scopes_of_its_ops():
    text = """HloModule toy
ENTRY %main (p: f32[125]) -> f32[125] {
  %p = f32[125]{0} parameter(0)
  %a = f32[125]{0} sine(%p), metadata={op_name="jit(f)/reference/sin"}
  %b = f32[125]{0} sine(%a), metadata={op_name="jit(f)/epochs/while/body/sin"}
  ROOT %c = f32[125]{0} copy(%b)
}"""
    program = Program(text, {"epochs": 1})
    assert [x.op.name for x in program.executions() if x.is_in("epochs")] == ["b", "c"]
    update = estimate({"step": program}, DECODE, UPDATE, CHIP, 4)["update"]
    assert (update["seconds"], update["mfu"], update["mfu_shared_prompts"]) == (3, 1 / 3, 1 / 6)
    offline = estimate({"step": Program(text, {})}, None, UPDATE, CHIP, 4)
    assert offline["update"]["seconds"] == offline["step_seconds"] == 3
    with pytest.raises(UserError, match="epochs"):
        estimate({"step": Program(text, {"epochs": 2})}, DECODE, UPDATE, CHIP, 4)


@pytest.mark.parametrize(
    ("body", "bound"),
    [
        (BRANCHES, "compute"),
        (COPY, "HBM"),
        (COPY + ', backend_config={"estimated_cycles":"70"}', "HBM"),
        (COPY + ', backend_config={"estimated_cycles":"700"}', "compute"),
        ("%x = f32[8,100]{1,0} all-gather(%row), replica_groups={}", "links"),
    ],
)
def test_a_phase_names_what_bounds_it(body, bound):
    assert estimate({"step": loop(body)}, None, UPDATE, CHIP, 1)["phases"]["update"]["bound"] == bound


def test_a_step_counts_each_call_of_each_program():
    programs = {"prefill": loop(BRANCHES, calls=2), "rollout": loop(BRANCHES, turns=5), "step": loop(COPY, "epochs")}
    programs |= {"reference": loop(BRANCHES), "reward": loop(BRANCHES, calls=3)}
    found = estimate(programs, DECODE, UPDATE, CHIP, 1)
    assert {name: x["seconds"] for name, x in found["phases"].items()} == {"sampling": 49, "scoring": 28, "update": 6.4}
    assert (found["rollout_seconds"], found["reference_seconds"], found["step_seconds"]) == (49, 7, 83.4)
    assert estimate(programs | {"reward 2": None}, DECODE, UPDATE, CHIP, 1)["step_seconds"] is None


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("%x = f32[1,100]{1,0} all-gather(%row), replica_groups=torus<4>", "line 39 .*replica_groups"),
        ("%x = f32[<=8,100]{1,0} copy(%cache)", "line 39 .*dynamic"),
        ("%x = f32[8,100]{1,0} Copy<%cache>", "line 39 .*no instruction"),
        ("%x = f32[8,100]{1,0} copy(%gone)", "line 39 .*%gone"),
        ("%x = f32[8,100]{1,0} fusion(%cache), calls=%gone", "line 39 .*%gone"),
        ("}\n%other () -> f32[] {", "%body has no ROOT"),
    ],
)
def test_hlo_that_cannot_be_read_is_an_error(body, reason):
    with pytest.raises(UserError, match=reason):
        seconds(body)


def test_the_table_shows_the_estimates():
    programs = {"rollout": loop(BRANCHES, turns=5), "step": loop(COPY, "epochs")}
    table = " ".join(" ".join(estimate_lines(estimate(programs, DECODE, UPDATE, CHIP, 1))).split())
    assert all(words in table for words in ("not measured", "whole step 41.4 s", "62.5%", "sort 100 elements"))


def settings(folder, config, **options):
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 100}))
    sizes = {"batch_size": 8, "group_size": 4, "max_prompt_tokens": 10, "max_new_tokens": 6, "dtype": "bfloat16"}
    return GRPOSettings(model=str(folder), data="", out="", reward="", **sizes | options)


LLAMA = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2}
GPT2 = {"model_type": "gpt2", "n_embd": 16, "n_layer": 3, "n_head": 4}
T5 = {"model_type": "t5", "d_model": 16, "d_ff": 32, "d_kv": 2, "num_heads": 4, "num_layers": 1}
T5 |= {"num_decoder_layers": 3, "decoder_start_token_id": 0}


@pytest.mark.parametrize(
    ("config", "block", "key_width"),
    [(LLAMA, 16 * (2 * 16 + 2 * 8 + 3 * 32), 8), (GPT2, 12 * 16 * 16, 16), (T5, 16 * (6 * 8 + 2 * 32), 8)],
)
def test_a_decode_step_needs_the_weights_and_a_prompt_once_on_each_shard(config, block, key_width, tmp_path):
    needs = make_programs(settings(tmp_path, config), make_mesh("fsdp=4")).decode
    token = 3 * 2 * key_width * 2
    assert needs.weight_bytes == 2 * (3 * block + 100 * 16)
    assert (needs.live_cache_bytes, needs.cache_bytes) == (token * (10 + 2 * 3), token * (10 + 2 * 6))
    assert needs.unshared_live_cache_bytes == token * 2 * (10 + 3)


def test_grpo_needs_the_flops_of_a_groups_prompt_once(tmp_path):
    programs = make_programs(settings(tmp_path, LLAMA), make_mesh("fsdp=2,tensor=2"))
    blocks, logits = 3 * 16 * (2 * 16 + 2 * 8 + 3 * 32), 8 * 6 * 100 * 16
    shared = blocks * (2 * 10 + 8 * 6) + logits
    assert programs.needed_flops == 5 * 2 * shared
    assert programs.update.flops == 6 * (blocks * 8 * 16 + logits + 3 * 16 * 8 * 16**2)
    assert programs.update.shared_flops == 6 * (shared + 3 * 16 * (2 * 10**2 + 8 * (16**2 - 10**2)))
    assert programs.decode.weight_bytes == blocks + 100 * 16


@pytest.mark.parametrize("prefix", ["missing/run", "taken"])
def test_an_unwritable_prefix_is_refused_before_compiling(prefix, tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "compile_phase", None)
    (tmp_path / "taken.step.hlo").mkdir()
    with pytest.raises(UserError, match="--save-hlo cannot write"):
        make_plan(settings(tmp_path, LLAMA), make_mesh("fsdp=4"), 10**9, tmp_path / prefix)
    assert not (tmp_path / "taken.rollout.hlo").exists()


def test_flops_have_the_turns_of_every_loop_multiplied_in():
    def nested(x):
        def five_products(x):
            return jax.lax.scan(lambda x, _: (x @ x, None), x, length=5)[0]

        with jax.named_scope("open"):
            return jax.lax.while_loop(lambda x: x.sum() < 1, five_products, x) @ jnp.ones((8, 2))

    text = jax.jit(nested).lower(np.ones((8, 8), np.float32)).compile().as_text()
    assert count_flops(Program(text, {"open": 3})) == 3 * 5 * 2 * 8**3 + 2 * 8 * 8 * 2


@pytest.mark.slow
def test_generation_gathers_no_weights_and_a_crowded_chip_gets_advice(tiny_family):
    sizes = {"batch_size": 4, "max_prompt_tokens": 6, "max_new_tokens": 4, "ppo_epochs": 2, "dtype": "float32"}
    plan = make_plan(
        PPOSettings(model=tiny_family("llama"), data="", out="", reward="", **sizes), make_mesh("fsdp=4"), 10**4
    )
    assert plan["phases"]["for_decoding"]["collectives"]["all-gather"]["bytes"] > 320 * 16 * 4
    assert plan["phases"]["rollout"]["collectives"] == plan["phases"]["prefill"]["collectives"] == {}
    assert plan["phases"]["rollout"]["working_bytes"] > sum(plan["sampling_bytes"].values()) > 320 * 16 * 4
    assert 0.9 < plan["flops"] / plan["needed_flops"] < 1.5
    assert not plan["fits"] and plan["estimates"] is None
    assert any("--lora-rank" in text for text in plan["advice"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("demo", "Name the algorithm"),
        ("kto --topology v9", "not of the form"),
        ("grpo --topology v5e:2x2 --group-size 1", "--group-size must be 2"),
    ],
)
def test_a_mistake_is_named(flags, message, tiny_model, capsys):
    assert main(["plan", *flags.split(), "--model", str(tiny_model)]) == 2
    assert message in capsys.readouterr().err
