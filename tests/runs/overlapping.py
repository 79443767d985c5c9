"""The environment, reward and settings of the runs that overlap. A command line can name the first two."""

import random
import time

ROWS = [{"prompt": "The film" + " is" * (i % 4), "turns": 1 + i % 3, "row": i} for i in range(64)]
RAGGED = {"max_new_tokens": 24, "stop_tokens": tuple(range(100, 130)), "batch_size": 8, "group_size": 2}
RAGGED |= {"optimizer": "sgd", "learning_rate": 0.3, "max_staleness": 2, "partial_rollout_tokens": 5}


class Counting:
    """Its answers depend on all earlier turns, and come after a random wait."""

    def reset(self, turns):
        self.left, self.read = turns, 0
        return " the" * (turns - 1)

    def step(self, reply):
        time.sleep(random.random() / 50)
        self.left, self.read = self.left - 1, self.read + len(reply)
        return " is" * (self.read % 3) + "." if self.left else None, self.read % 5 / 10


def late(completions, environments=None, **_):
    time.sleep(random.random() / 10)
    return [len(x) % 7 / 7 + (environments[i].read % 2 if environments else 0) for i, x in enumerate(completions)]
