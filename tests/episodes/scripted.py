"""A real `Task` whose sampler writes given replies, so that nothing compiles."""

from types import SimpleNamespace

import numpy as np
from datasets import Dataset

from rlhfjax.data.reading.columns import DataOptions
from rlhfjax.data.tokenizing.table import prepare
from rlhfjax.generation import Sampling
from rlhfjax.recipes.online import TaskOptions
from rlhfjax.runs.task import Task
from tests.episodes.chat import chat_tokenizer

TOKENIZER = chat_tokenizer()


class Responses(SimpleNamespace):
    def replace(self, **changes):
        return Responses(**vars(self) | changes)


class Script:
    """Stands in for the devices and their sampler. `replies` has each row's turns."""

    is_sharded = False

    def __init__(self, replies, width):
        self._replies, self._width = replies, width

    def own_rows(self, count):
        return np.arange(count)

    def all_rows(self, rows):
        return rows

    def sampler(self, make):
        return self

    def begin(self, snapshot, inputs):
        rows = len(self._replies)
        self._left = [iter(turns) for turns in self._replies]
        tokens, lengths = np.zeros((rows, self._width), np.int32), np.zeros(rows, np.int32)
        self.responses = Responses(prompts=inputs[0], tokens=tokens, lengths=lengths, ended=np.ones(rows, bool))
        for row in range(rows):
            self._write(row, [])
        return self

    def advance(self, decoding, given):
        for row in np.flatnonzero(given.turn_ends):
            self._write(row, given.tokens[row, : given.counts[row]].tolist())
        return self, (self.responses.tokens, self.responses.lengths, np.zeros(len(self._replies), bool))

    def finish(self, decoding):
        return self.responses

    def _write(self, row, observation):
        ids, start = [*observation, *TOKENIZER.encode(next(self._left[row])), 0], self.responses.lengths[row]
        self.responses.tokens[row, start : start + len(ids)] = ids
        self.responses.lengths[row] += len(ids)


def scripted(replies, rows=({"prompt": "It"},), max_new_tokens=64, positions=4096, **options):
    """The task, and a function that plays one batch. Each of `rows` gets an equal share of `replies`."""
    network = SimpleNamespace(eos_tokens=(0,), max_positions=positions)
    model = SimpleNamespace(tokenizer=TOKENIZER, network=network, config=SimpleNamespace(is_encoder_decoder=False))
    task = Task(
        TaskOptions(**{"max_prompt_tokens": 1000, "chat": True} | options), model, Script(replies, max_new_tokens)
    )
    table = prepare(Dataset.from_list(list(rows)), task.encoder, DataOptions())
    task.load_rewards()
    batch = task.batch(table, np.arange(len(rows)).repeat(len(replies) // len(rows)), table.column("length").max())
    respond = task.responder(Sampling(max_new_tokens=max_new_tokens), 1)
    return task, lambda: respond(None, batch)


def scores(replies, **options):
    task, play = scripted(replies, **options)
    return task.scores(play())
