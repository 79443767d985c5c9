"""A response with stop texts is the one without them, cut after the first token at which its text holds one."""

from types import SimpleNamespace

import numpy as np
import pytest

from rlhfjax import training
from rlhfjax.cli import main
from rlhfjax.sampling import Request, Sampler, Sampling, Weights
from rlhfjax.tasks.stop_texts import Vocabulary
from tests.tiny import loaded, read_jsonl, tiny_tokenizer, write_jsonl

TOKENIZER = tiny_tokenizer()
VOCABULARY = Vocabulary(SimpleNamespace(tokenizer=TOKENIZER, network=SimpleNamespace(vocab_size=len(TOKENIZER))))


def cut(tokens, texts):
    ends = (n for n in range(1, len(tokens)) if any(x in TOKENIZER.decode(tokens[:n]) for x in texts))
    return tokens[: next(ends, len(tokens))]


@pytest.mark.parametrize("stop", ["</answer>", "e f", "\n\n", "好了", " is", "<|endoftext|>", "aa"])
def test_the_token_that_completes_a_text_is_found(stop):
    tokens = TOKENIZER.encode(f"It is </ans, a 好 the film\n{stop} and the film{stop}")
    own = VOCABULARY.stop((stop,))
    first = next(n for n in range(1, len(tokens)) if own.last_tokens[tokens[n - 1]] and own.is_met(tokens[:n]))
    assert tokens[:first] == cut(tokens, [stop])


def test_the_sampler_stops_there_and_draws_the_same_tokens(tiny_model):
    policy, params = loaded(tiny_model)
    sampler = Sampler(policy, Sampling(max_new_tokens=24, ignore_eos=True), slots=4)

    def sampled(stop):
        requests = [Request([5, 6], np.array([0, i], np.uint32), 24, stop=stop) for i in range(8)]
        return sampler.sample(Weights(params), requests, 2)

    whole = [x.response.tokens.tolist() for x in sampled(None)]
    pairs = (TOKENIZER.decode(x[i : i + 2]) for x in whole[:4] for i in range(5, 20))
    texts = tuple(text for text in pairs if text.isascii())[::4]
    found = sampled(VOCABULARY.stop(texts))
    assert [x.response.tokens.tolist() for x in found] == [cut(x, texts) for x in whole]
    assert {x.ended for x in found} == {True, False} and all(x.ended or len(x.response.tokens) == 24 for x in found)


def test_a_run_trains_with_them_and_generate_and_eval_remember_them(tiny_model, tmp_path, one_device):
    def ends_at_its_first_e(prompts, responses):
        return [float("e" not in x[:-8] and "e" in x) for x in responses]

    data, run = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "It"}] * 4), tmp_path / "run"
    flags = f"grpo --model {tiny_model} --data {data} --out {run} --reward pattern:s --steps 1 --batch-size 8"
    assert main([*flags.split(), "--max-new-tokens", "32", "--ignore-eos", "--stop", "e", "never"]) == 0
    for sample in read_jsonl(run / "samples.jsonl"):
        assert "e" not in "".join(sample["tokens"][:-1]) and ("e" in sample["response"] or len(sample["tokens"]) == 32)
    texts = training.generate_text(training.GenerateSettings(model=run, ignore_eos=True), ["It"] * 8)
    assert np.mean(ends_at_its_first_e(None, texts)) > 0.7
    settings = training.EvalSettings(model=run, data=data, reward=ends_at_its_first_e, ignore_eos=True)
    assert training.evaluate(settings)["models"][0]["sampled"]["reward"]["mean"] > 0.7
