"""The plan's reading of a GPU's HLO, against sums done by hand. Real programs are in tests/gpu."""

import pytest
from pytest import approx

from rlhfjax.cli import main
from rlhfjax.plan import costs, pods
from rlhfjax.plan.chips import Chip
from rlhfjax.plan.counts import count_collectives, count_flops, first_group
from rlhfjax.plan.estimates import estimate
from rlhfjax.plan.needs import DecodeNeeds, UpdateNeeds
from rlhfjax.plan.schedule import Program

GPU = Chip("toy", flops=1e6, hbm_bandwidth=1e6, clock=None, link_bandwidth=1e11)
UPDATE = UpdateNeeds(flops=1, shared_flops=1)
DECODE = DecodeNeeds(steps=7, weight_bytes=1, live_cache_bytes=1, unshared_live_cache_bytes=1, cache_bytes=1, layers=1)
HLO = """HloModule toy, num_partitions=16

%product (a: bf16[4,16], b: bf16[16,32]) -> f32[4,32] {
  %a = bf16[4,16]{1,0} parameter(0)
  %b = bf16[16,32]{1,0} parameter(1)
  ROOT %c = f32[4,32]{1,0} dot(%a, %b), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}

%again (p: pred[]) -> pred[] {
  ROOT %p = pred[] parameter(0)
}

%flip (p: pred[]) -> pred[] {
  %p = pred[] parameter(0)
  ROOT %not = pred[] not(%p)
}

%token (p: pred[]) -> pred[] {
  %rows = bf16[4,16]{1,0} constant({...})
  %weights = bf16[16,32]{1,0} constant({...})
  %queries = bf16[4,1,2,8]{3,2,1,0} constant({...})
  %keys = bf16[4,16,1,8]{3,2,1,0} constant({...})
  ROOT %p = pred[] parameter(0)
  BODY
}

ENTRY %main (p: pred[]) -> pred[] {
  %p = pred[] parameter(0)
  ROOT %loop = pred[] while(%p), condition=%again, body=%token, metadata={op_name="jit(f)/decode/while"}
}
"""
TRITON = "%x = f32[4,32]{1,0} fusion(%rows, %weights), kind=kCustom, calls=%product"
CUBLAS = (
    '%x = (f32[4,32]{1,0}, s8[4194304]{0}) custom-call(%rows, %weights), custom_call_target="__cublas$lt$matmul", '
    'backend_config={"gemm_backend_config":{"dot_dimension_numbers":{"lhs_contracting_dimensions":["1"]}}}'
)
CUDNN = (
    "%x = (bf16[4,2,1,8]{3,1,2,0}, u8[256]{0}) custom-call(%queries, %keys, %keys), "
    'custom_call_target="__cudnn$fmhaSoftmax", metadata={op_name="jit(f)/decode/while/body/PART/attention"}, '
    'backend_config={"intermediate_tensor_shape": {"dimensions": ["4", "2", "1", "16"]}, "mask_type": "PADDING"}'
)
INNER = '%x = pred[] while(%p), condition=%again, body=%flip, metadata={op_name="jit(f)/decode/while/body/inner/while"}'


def program(body):
    return Program(HLO.replace("BODY", body), {"decode": 7, "inner": 3}, response_tokens=7)


def token(body):
    return estimate({"rollout": program(body)}, DECODE, UPDATE, GPU, 1)["decode"]


@pytest.mark.parametrize("body", [TRITON, CUBLAS])
def test_a_product_has_flops_and_its_workspace_is_no_traffic(body):
    found, flops = token(body), 2 * 4 * 16 * 32
    assert count_flops(program(body)) == 7 * flops
    assert (found["hbm_bytes"], found["launches"], found["host_waits"]) == (128 + 1024 + 512, 1, 0)
    assert found["seconds"] == approx(flops / 1e6 / costs.GPU_PRODUCT_SHARE_OF_PEAK + costs.LAUNCH_SECONDS)


@pytest.mark.parametrize(("part", "live_columns"), [("prompt_part", 16), ("response_part", (0 + 6) / 2)])
def test_cudnn_reads_only_the_live_keys_and_values_of_a_response(part, live_columns):
    found, column = token(CUDNN.replace("PART", part)), 2 * 4 * 8 * 2
    assert (found["hbm_bytes"], found["whole_operand_bytes"]) == (256 + live_columns * column, 256 + 16 * column)
    flops = 2 * 2 * (4 * 2 * 8) * live_columns
    assert found["seconds"] == approx(flops / 1e6 / costs.ATTENTION_SHARE_OF_PEAK + costs.LAUNCH_SECONDS)


@pytest.mark.parametrize(
    ("body", "launches", "waits"),
    [
        (INNER, 3, 4),
        (INNER + ', backend_config={"known_trip_count":{"n":"5"}}', 5, 0),
        ("%x = pred[] conditional(%p, %p, %p), true_computation=%flip, false_computation=%again", 1, 1),
        ('%x = f32[9]{0} custom-call(), custom_call_target="AllocateBuffer"', 0, 0),
    ],
)
def test_the_host_waits_for_each_condition_that_depends_on_data(body, launches, waits):
    found = token(body)
    assert (found["launches"], found["host_waits"]) == (launches, waits)
    moving = found["hbm_bytes"] / 1e6 / costs.GPU_SHARE_OF_BANDWIDTH
    assert found["seconds"] == approx(moving + launches * costs.LAUNCH_SECONDS + waits * costs.HOST_WAIT_SECONDS)


def test_the_updates_other_bytes_leave_out_products_and_attention():
    body = "\n  ".join([CUBLAS, CUDNN.replace("%x", "%y"), "%z = f32[4,16]{1,0} convert(%rows)"])
    found = estimate({"step": program(body)}, None, UPDATE, GPU, 1)["update"]
    assert (found["other_bytes"], found["product_flops"]) == (7 * (128 + 256), 7 * 2 * 4 * 16 * 32)
    assert (found["launches"], found["host_waits"]) == (7 * 3, 8)


@pytest.mark.parametrize(
    ("groups", "first", "bandwidth"),
    [
        ("{{0,1},{2,3}}", [0, 1], 2e11),
        ("[8,2]<=[2,8]T(1,0)", [0, 8], costs.NETWORK_BANDWIDTH),
        ("mesh['a'=2,'b'=8] {'b'}", list(range(8)), 2e11),
        ("mesh['a'=2,'b'=8] {'a','b':(1)2}", [0, 4, 8, 12], 2 * costs.NETWORK_BANDWIDTH),
        ("mesh['a'=8,'b'=2], device_ids=([2,8]T(1,0)) {'b'}", [0, 8], costs.NETWORK_BANDWIDTH),
    ],
)
def test_a_ring_that_leaves_its_host_goes_at_the_networks_speed(groups, first, bandwidth):
    gather = program(
        "%x = ((bf16[4,16], bf16[16,32]), (bf16[400000], bf16[600000])) "
        f"all-gather-start(%rows, %weights), replica_groups={groups}"
    )
    (cost,), size = [x for x in costs.price(gather, GPU) if x.basis == "ring"], len(first)
    assert first_group(cost.execution.op) == first
    assert count_collectives(gather) == {"all-gather while decoding": {"calls": 7, "bytes": 7 * 2 * 10**6}}
    assert cost.link_seconds == approx(7 * (costs.HOP_LATENCY * size / 2 + 2e6 * (size - 1) / size / bandwidth))


@pytest.mark.parametrize(
    ("topology", "message"),
    [("h100:8", '"cuda-compiler" extra'), ("h100:12", "no whole number of hosts"), ("h100:0", "of the form h100:8")],
)
def test_a_missing_plugin_or_a_wrong_count_is_named(topology, message, tiny_model, monkeypatch, capsys):
    find_spec = pods.importlib.util.find_spec
    monkeypatch.setattr(
        "importlib.util.find_spec", lambda name, *_: None if "jax_cuda" in name else find_spec(name, *_)
    )
    assert main(["plan", "sft", "--model", str(tiny_model), "--topology", topology]) == 2
    assert message in capsys.readouterr().err
