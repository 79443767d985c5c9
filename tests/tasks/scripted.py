"""A real `Task` whose sampler writes given replies, so that nothing compiles."""

from types import SimpleNamespace

import numpy as np
from datasets import Dataset

from rlhfjax.data.reading.columns import DataOptions
from rlhfjax.data.tokenizing.table import prepare
from rlhfjax.sampling.settings import Sampling
from rlhfjax.sampling.trajectories import Trajectory
from rlhfjax.sampling.waiting import until_done
from rlhfjax.tasks.options import TaskOptions
from rlhfjax.tasks.task import Task
from tests.tasks.chat import chat_tokenizer

TOKENIZER = chat_tokenizer()


class Script:
    """Stands in for the devices and their sampler. `replies` has each row's turns."""

    is_sharded = False

    def __init__(self, replies, max_new_tokens):
        self._replies, self.sampling = replies, Sampling(max_new_tokens=max_new_tokens)

    def own_rows(self, count):
        return np.arange(count)

    def prepared(self, weights):
        return weights

    def steps(self, weights, batches, *_):
        """All rows take their turns together."""
        [requests] = batches
        yield None
        tokens, replies, going_on = [[] for _ in requests], list(map(iter, self._replies)), range(len(requests))
        while going_on:
            for row in going_on:
                tokens[row] += [*TOKENIZER.encode(next(replies[row])), 0]
            answers = {row: requests[row].responder.end_turn(list(tokens[row])) for row in going_on}
            yield from until_done([*answers.values()])
            observations = {row: requests[row].responder.observe(x.result()) for row, x in answers.items()}
            going_on = [row for row, observation in observations.items() if observation]
            for row in going_on:
                tokens[row] += observations[row].tokens
        responses = (SimpleNamespace(tokens=np.array(own)) for own in tokens)
        return [Trajectory(x.prompt, None, y, True) for x, y in zip(requests, responses, strict=True)]


def scripted(replies, rows=({"prompt": "It"},), max_new_tokens=64, positions=4096, **options):
    """The task, and a function that plays one batch. Each of `rows` gets an equal share of `replies`."""
    network = SimpleNamespace(eos_tokens=(0,), max_positions=positions)
    model = SimpleNamespace(tokenizer=TOKENIZER, network=network, config=SimpleNamespace(is_encoder_decoder=False))
    script = Script(replies, max_new_tokens)
    task = Task(TaskOptions(**{"max_prompt_tokens": 1000, "chat": True} | options), model, script)
    table = prepare(Dataset.from_list(list(rows)), task.encoder, DataOptions())
    task.load_rewards()
    batch = task.batch(table, np.arange(len(rows)).repeat(len(replies) // len(rows)), table.column("length").max(), 1)
    return task, lambda: task.collect(script, None, batch, np.zeros(len(replies)))


def scores(replies, **options):
    task, play = scripted(replies, **options)
    return task.scores(play())
