"""Within the limit nothing is cut. Past it a chat stays a chat, and no cut invents an ending or a preference."""

import re

import datasets
import numpy as np
import pytest

from rlhfjax.errors import UserError
from rlhfjax.runs.batches import Batches, encode_batch
from tests.data.chats import EOS, TEXT_ONLY, Prepared, bot, system, user

CONTEXT = 131072
LONG = [system("S"), user("x " * 60 + "Why?")]
HEAD = r"<\|system\|>S<\|end\|><\|user\|>[x ]*Why\?<\|end\|><\|assistant\|>"
ASKED = "<|user|>Q<|end|><|assistant|>"


def prepared(command, *rows, limit=CONTEXT, **options):
    return Prepared(datasets.Dataset.from_list(list(rows)), command, TEXT_ONLY, limit, **options)


def test_a_reward_pair_with_a_long_prompt_stays_one_chat():
    row = {"prompt": LONG, "chosen": "A", "rejected": "B B"}
    whole, cut = prepared("reward", row), prepared("reward", row, limit=32)
    assert LONG[1]["content"] in whole.texts[0] and "none cut or dropped" in whole.summary
    head = re.match(HEAD, cut.texts[0])[0]
    assert cut.texts == [f"{head}A<|end|>", f"{head}B B<|end|>"]
    assert max(map(len, cut.rows["tokens"][0])) <= 32
    assert "1 with the prompt shortened" in cut.summary
    assert f"--max-length {len(whole.rows['tokens'][0][1])} would fit" in cut.summary


@pytest.mark.parametrize("command", ["sft", "dpo", "reward"])
@pytest.mark.parametrize("chat", [False, True])
def test_a_completion_that_is_cut_has_no_ending(command, chat):
    found = prepared(command, {"prompt": "Q", "chosen": " y" * 60, "rejected": " B"}, limit=24, chat=chat)
    assert re.fullmatch(rf"{re.escape(ASKED if chat else 'Q')}⟦?[y ]+⟧?", found.texts[0])
    assert "1 with the completion's end cut" in found.summary


@pytest.mark.parametrize(("chat", "head", "end"), [(False, "Q", EOS), (True, ASKED, f"<|end|>{EOS}")])
def test_a_response_that_sampling_had_cut_has_no_ending(chat, head, end):
    rows = [{"prompt": "Q", "completion": "So", "completion_ended": ended} for ended in (False, True)]
    found = prepared("sft", *rows, chat=chat)
    assert found.texts == [f"{head}⟦So⟧", f"{head}⟦So{end}⟧"]
    assert "1 with a completion that had not ended" in found.summary and "not used" not in found.summary
    pair = prepared("dpo", {"prompt": "Q", "chosen": "A", "rejected": "So", "rejected_ended": False}, chat=chat)
    assert pair.texts == [f"{head}⟦A{end}⟧", f"{head}⟦So⟧"]


@pytest.mark.parametrize(("command", "unpair"), [("dpo", False), ("kto", True), ("reward", False)])
def test_sides_that_are_equal_before_or_after_a_cut_are_dropped(command, unpair):
    late, equal, sound = (
        {"prompt": "Q", "chosen": chosen, "rejected": rejected}
        for chosen, rejected in [(" y" * 60 + " A", " y" * 60 + " B"), (" A", " A"), (" A", " B")]
    )
    for limit, dropped in [(CONTEXT, 1), (24, 2)]:
        found = prepared(command, late, equal, sound, limit=limit, chat=True, unpair=unpair)
        assert len(found.texts) == 2 * (3 - dropped)
        assert all(one != other for one, other in zip(found.texts[::2], found.texts[1::2], strict=True))
        assert f"{dropped} dropped with both sides alike" in found.summary


def test_a_batch_of_ones_own_refuses_equal_sides():
    tokenizer = prepared("sft", {"text": "A"}).tokenizer
    with pytest.raises(UserError, match="1 dropped with both sides alike"):
        encode_batch("dpo", tokenizer, [{"prompt": "Q", "chosen": " A", "rejected": " A"}], 16)


def test_ktos_mismatched_rows_keep_their_whole_prompt_and_are_counted():
    rows = [
        {"prompt": LONG, "completion": [bot("A")], "label": True},
        {"prompt": [system("S"), user("Why?")], "completion": [bot("y " * 60)], "label": False},
    ]
    whole = prepared("kto", *rows)
    tight = prepared("kto", *rows, limit=max(len(tokens) for [tokens] in whole.rows["tokens"]))
    assert "none cut or dropped" in whole.summary
    assert tight.texts == whole.texts and "2 used; 1 whose mismatched row is cut" in tight.summary
    own = encode_batch("kto", tight.tokenizer, rows, tight.encoder.cutter.max_length)
    batches = [Batches(found.table, found.encoder, 2, 1, 0, True).at(0) for found in (whole, tight)]
    for batch, has_ended in zip([*batches, own], [True, False, False], strict=True):
        pairs = zip(np.asarray(batch.mismatched.tokens), np.asarray(batch.mismatched.mask), strict=True)
        [text] = [text for tokens, mask in pairs if "x x" in (text := whole.tokenizer.decode(tokens[mask]))]
        assert re.match(HEAD + "y", text) and LONG[1]["content"] in text
        assert text.endswith(EOS) == has_ended
