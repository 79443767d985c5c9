"""What each shape of row becomes, with GPT-2's real tokenizer."""

import copy

import datasets
import pytest
from transformers import AutoTokenizer

from rlhfjax.data.reading.columns import DataOptions
from rlhfjax.data.tokenizing.prompts import PromptEncoder
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.table import prepare
from rlhfjax.errors import UserError
from tests.tiny import DISTILGPT2, make_encoder, save_tiny_judge, write_jsonl

END = "<|endoftext|>"


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


@pytest.fixture(scope="module")
def gpt2():
    return AutoTokenizer.from_pretrained(DISTILGPT2)


@pytest.fixture
def table(gpt2, tmp_path):
    def make(command, *rows, max_length=64, unpair=False, template=None, tokenizer=gpt2, **options):
        tokenizer = copy.copy(tokenizer)
        tokenizer.init_kwargs = dict(tokenizer.init_kwargs)  # a reward model records its form there
        (tmp_path / "chat.jinja").write_text(template or "")
        encoder = make_encoder(command, tokenizer, max_length, template and str(tmp_path / "chat.jinja"), unpair)
        return prepare(write_jsonl(tmp_path / "rows.jsonl", rows), encoder, DataOptions(**options))

    return make


@pytest.fixture
def marked(gpt2):
    def texts(table):
        """Each sequence, with what is trained in square brackets."""
        pairs = (
            pair for row in table.rows.data.to_pylist() for pair in zip(row["tokens"], row["trained"], strict=True)
        )
        pieces = (
            [f"[{gpt2.decode(t)}]" if on else gpt2.decode(t) for t, on in zip(*pair, strict=True)] for pair in pairs
        )
        return ["".join(sequence).replace("][", "") for sequence in pieces]

    return texts


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "It was", "completion": " good"}, f"It was[ good{END}]"),
        ({"prompt": "", "completion": "Good"}, f"{END}[Good{END}]"),
        ({"prompt": "It was", "completion": f" good{END}"}, f"It was[ good{END}]"),
        ({"prompt": "It was", "completion": ""}, f"It was[{END}]"),
        ({"prompt": f"It{END}", "completion": ""}, f"It{END}[{END}]"),
        ({"text": "It was good", "label": 0}, f"{END}[It was good{END}]"),
        (f"{END}It was good", f"{END}[It was good{END}]"),
        ({"prompt": [user("Hi")], "completion": [bot("Yes")]}, f"User: Hi\n\nAssistant:[ Yes{END}]"),
        (
            {"messages": [user("Hi"), bot("Yes"), user("So"), bot(f"No{END}"), user("Bye")]},
            f"User: Hi\n\nAssistant:[ Yes{END}]\n\nUser: So\n\nAssistant:[ No{END}]",
        ),
        (
            {"system": "Be kind", "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]},
            f"System: Be kind\n\nUser: Hi\n\nAssistant:[ Yes{END}]",
        ),
        ({"instruction": "Add", "input": "1, 2", "output": "3"}, f"User: Add\n\n1, 2\n\nAssistant:[ 3{END}]"),
        ({"prompt": "It was", "chosen": " good", "rejected": " bad"}, f"It was[ good{END}]"),
        ({"input": "It was", "output": " good"}, f"It was[ good{END}]"),
        ({"prompt": "Hi", "completion": [user("Hi"), bot("Yes")]}, f"User: Hi\n\nAssistant:[ Yes{END}]"),
    ],
)
def test_sft(table, marked, row, expected):
    assert marked(table("sft", row)) == [expected]


CHAT = "User: Hi\n\nAssistant:"
TURNS = "\n\nHuman: Hi\n\nAssistant: Yes\n\nHuman: So\n\nAssistant:"


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "It is:", "chosen": " a good", "rejected": " a gory"}, "It is:"),
        ({"chosen": f"{TURNS} a good", "rejected": f"{TURNS} a gory"}, TURNS),
        ({"prompt": TURNS, "chosen": f"{TURNS} a good", "rejected": f"{TURNS} a gory"}, TURNS),
        ({"input": "It is:", "chosen": " a good", "rejected": " a gory"}, "It is:"),
        (
            {
                "prompt": [{"role": "system", "content": "Be kind"}, user("Hi")],
                "chosen": [user("Hi"), bot("a good")],
                "rejected": [user("Hi"), bot("a gory")],
            },
            f"System: Be kind\n\n{CHAT}",
        ),
        ({"prompt": [user("Hi")], "chosen": [bot("a good")], "rejected": [bot("a gory")]}, CHAT),
        ({"chosen": [user("Hi"), bot("a good")], "rejected": [user("Hi"), bot("a gory")]}, CHAT),
        ({"prompt": "Hi", "chosen": [user("Hi"), bot("a good")], "rejected": [user("Hi"), bot("a gory")]}, CHAT),
        ({"instruction": "Hi", "input": "", "output": "x", "chosen": "a good", "rejected": "a gory"}, CHAT),
        (
            {
                "conversations": [{"from": "human", "value": "Hi"}],
                "chosen": {"from": "gpt", "value": "a good"},
                "rejected": {"from": "gpt", "value": "a gory"},
            },
            CHAT,
        ),
    ],
)
def test_pairs(table, marked, row, prompt):
    expected = [f"{prompt}[ a good{END}]", f"{prompt}[ a gory{END}]"]
    assert marked(table("dpo", row)) == expected
    end = END if prompt.endswith(CHAT) else ""  # a conversation is scored as its template writes it
    assert marked(table("reward", row)) == [f"{prompt} a good{end}", f"{prompt} a gory{end}"]
    unpaired = table("kto", row, unpair=True)
    assert (marked(unpaired), unpaired.rows.data["label"].to_pylist()) == (expected, [True, False])


def test_an_implicit_prompt_never_ends_inside_a_word(table, marked):
    assert marked(table("dpo", {"chosen": "It is good", "rejected": "It is gory"}))[0] == f"It is[ good{END}]"


def test_a_label_judges_the_last_reply_and_sft_leaves_out_bad_ones(table, marked):
    rows = [
        {"messages": [user("Hi"), bot("Yes"), user("So"), bot(text)], "label": text == "Good"}
        for text in ("Good", "Bad")
    ]
    assert marked(table("kto", *rows))[1] == f"{CHAT} Yes{END}\n\nUser: So\n\nAssistant:[ Bad{END}]"
    assert "2 rows read, 1 used; 1 dropped as labelled undesirable" in table("sft", *rows).summary
    assert len(table("sft", *rows, label_column="")) == 2


def test_a_token_that_merges_across_the_boundary_is_scored(table):
    row = table("kto", {"prompt": "It was ", "completion": "good", "label": True}).rows.data.to_pylist()[0]
    assert (row["tokens"], row["trained"]) == ([[1026, 373, 922, 50256]], [[False, False, True, True]])


def test_a_template_and_a_tokenizer_that_both_add_bos_and_eos_give_one_of_each(table, marked):
    tokenizer = AutoTokenizer.from_pretrained(DISTILGPT2, add_bos_token=True)
    template = (
        "{{ bos_token }}{% for m in messages %}<{{ m.role }}> {{ m.content }}"
        "{{ eos_token + '\n' if m.role == 'assistant' else '\n' }}{% endfor %}"
        "{{ '<assistant>' if add_generation_prompt else '' }}"
    )
    chat = table("sft", {"messages": [user("Hi"), bot("Yes")]}, template=template, tokenizer=tokenizer)
    assert marked(chat) == [f"{END}<user> Hi\n<assistant>[ Yes{END}]"]
    pair = {"prompt": [user("Hi")], "chosen": [bot("Yes")], "rejected": [bot("No")]}
    scored = table("reward", pair, template=template, tokenizer=tokenizer)
    assert marked(scored)[0] == f"{END}<user> Hi\n<assistant> Yes{END}\n"
    cut = table("sft", {"prompt": "a b c d", "completion": " e"}, max_length=4, tokenizer=tokenizer)
    assert marked(cut) == [f"{END} d[ e{END}]"]


def test_a_long_prompt_loses_its_start_and_the_cuts_are_reported(table, marked):
    prompt = "a b c d e f g h"
    cut = table(
        "sft", {"prompt": prompt, "completion": " i j"}, {"prompt": prompt, "completion": " k" * 9}, max_length=8
    )
    assert marked(cut) == [f" d e f g h[ i j{END}]", " g h[ k k k k k k]"]
    assert "2 with the prompt's start cut; 1 with the completion's end cut" in cut.summary
    assert f"first row:  d e f g h⟦ i j{END}⟧" in cut.summary
    pair = table("dpo", {"prompt": prompt, "chosen": " i", "rejected": " j k l"}, max_length=8)
    assert marked(pair) == [f" e f g h[ i{END}]", f" e f g h[ j k l{END}]"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "a b c d e f g h i"}, "a b c d e f g"),
        ({"prompt": "a b c d e f g h i"}, " c d e f g h i"),
        ({"prompt": ""}, END),
        ({"messages": [user("Hi"), bot("Yes")]}, CHAT),
        ({"chosen": "It is good", "rejected": "It is gory"}, "It is"),
    ],
)
def test_prompts(gpt2, row, expected):
    encoder = PromptEncoder(gpt2, Renderer(copy.copy(gpt2)), 7)
    assert (
        gpt2.decode(
            prepare(datasets.Dataset.from_list([row]), encoder, DataOptions()).rows.data.to_pylist()[0]["tokens"]
        )
        == expected
    )


@pytest.mark.parametrize(
    ("command", "row", "message"),
    [
        ("kto", {"chosen": "a", "rejected": "b"}, "--unpair"),
        ("sft", {"messages": [user("Hi")]}, "no assistant message"),
        ("sft", {"messages": [{"role": "narrator", "content": "Hi"}]}, "the role 'narrator'"),
        ("sft", {"messages": [user("Hi"), bot("No") | {"weight": 0.5}]}, "'weight' is 0.5"),
        ("sft", {"messages": [user("Hi"), bot("No")] * 501}, "limit of 1,000 messages"),
        ("reward", {"chosen": "a", "rejected": "b", "margin": 10**400}, "not a number"),
        ("sft", {"messages": "Hi"}, "not a list of messages"),
        ("dpo", {"chosen": "a", "rejected": [bot("b")]}, "both text or both messages"),
        ("reward", {"chosen": "a", "rejected": "b", "margin": "1,5"}, "'1,5', not a number"),
    ],
)
def test_a_row_that_fits_no_shape_is_named(table, command, row, message):
    with pytest.raises(UserError, match=f"rows.jsonl, line 1: .*{message}"):
        table(command, row)


def test_a_reward_pair_keeps_one_prompt_and_its_closing_token(table, marked, tmp_path):
    row = {"prompt": "a b c d", "chosen": " x" * 9, "rejected": " y"}
    assert marked(table("reward", row, max_length=8)) == [" c d x x x x x x", " c d y"]
    bert = AutoTokenizer.from_pretrained(save_tiny_judge(tmp_path / "judge"))
    pair = table(
        "reward", {"prompt": "the the film", "chosen": " is" * 9, "rejected": ""}, max_length=9, tokenizer=bert
    )
    assert bert.batch_decode(pair.rows.data.to_pylist()[0]["tokens"]) == [
        "[CLS] film is is is is is is [SEP]",
        "[CLS] film [SEP]",
    ]


def test_the_longer_answer_baseline(table):
    rows = [{"prompt": "", "chosen": chosen, "rejected": "bb"} for chosen in ("a", "aa", "aaa")]
    assert table("dpo", *rows).column("longer_wins").tolist() == [0, 0.5, 1]


def test_a_later_row_may_have_an_input_but_not_a_label_that_the_first_lacked(table, marked):
    first = {"instruction": "Hi", "output": "Yes"}
    assert marked(table("sft", first, first | {"input": "you"}))[1] == f"User: Hi\n\nyou\n\nAssistant:[ Yes{END}]"
    with pytest.raises(UserError, match="line 2: 'label' is here, but not in the first row"):
        table("sft", first, first | {"label": False})


def test_a_named_column_is_never_ignored_and_unused_ones_are_listed(table):
    row = {"text": "Article", "summary": "Short"}
    with pytest.raises(UserError, match=r"with --completion-column, found nothing to train on.*--prompt-column"):
        table("sft", row, completion_column="summary")
    assert "text (plain); not used: 'summary'" in table("sft", row).summary
    glued = table("sft", row, prompt_column="text", completion_column="summary")
    assert "1 with no space between prompt and completion" in glued.summary


def test_a_template_that_renders_the_last_turn_differently_or_not_at_all(table, marked):
    row = {"messages": [user("Hi"), bot("Yes"), user("So"), bot("No")]}
    template = (
        "{% for m in messages %}{{ m.role }}:{{ ' hm' if loop.last and m.role == 'assistant' else '' }}"
        " {{ m.content + eos_token }}{% endfor %}{{ 'assistant:' if add_generation_prompt else '' }}"
    )
    expected = f"user: Hi{END}assistant:[ Yes{END}]user: So{END}assistant:[ hm No{END}]"
    assert marked(table("sft", row, template=template)) == [expected]
    for template, message in (("chatml", "leaves out the assistant's reply"), ("{{ 1 + 'a' }}", "template failed")):
        with pytest.raises(UserError, match=message):
            table("sft", row, template=template)
