"""One policy, three tasks: a prefix asks for a sentiment, and the reward reads the row's `task` column.

    python scripts/examples/sentiment_control.py --data sst2_train.jsonl

Rows have `text`. Running it again resumes.
"""

from itertools import product

import numpy as np
from common import SENTIMENT, flags, openers, read_rows, summarise
from datasets import Dataset

from rlhfjax import training

TASKS = {"[positive]": lambda logit: logit, "[neutral]": lambda logit: 4 - 2 * abs(logit), "[negative]": np.negative}
NEW_TOKENS, JUDGED = 10, 64


def main() -> None:
    arguments = flags(__doc__, "distilbert/distilgpt2", "control").parse_args()
    classifier, starts = training.ClassifierReward(SENTIMENT), openers(read_rows(arguments.data), 2)

    def reward(prompts: list[str], responses: list[str], task: list[str]) -> list[float]:
        # The classifier must not see the prefix, or it would judge that.
        logits = classifier([prompt.partition("]")[2] for prompt in prompts], responses)
        return [TASKS[name](logit) for name, logit in zip(task, logits, strict=True)]

    rows = [{"prompt": f"{task} {start}", "task": task} for start, task in product(starts[JUDGED:], TASKS)]
    settings = training.PPOSettings(
        model=arguments.model,
        data=Dataset.from_list(rows),
        reward=reward,
        out=arguments.out,
        steps=40,
        batch_size=48,
        minibatch_size=24,
        ppo_epochs=2,
        max_prompt_tokens=6,
        keep_prompt="start",
        max_new_tokens=NEW_TOKENS,
        learning_rate=1e-4,
        kl_coef=0.05,
    )
    summarise(training.train_ppo(settings))
    for task in TASKS:
        sampling = training.GenerateSettings(model=arguments.out, max_new_tokens=NEW_TOKENS)
        responses = training.generate_text(sampling, [f"{task} {start}" for start in starts[:JUDGED]])
        logit = classifier(starts[:JUDGED], responses).mean()
        print(f"{task}: mean positive logit {logit:.2f} on held-out openers, as in {starts[0] + responses[0]!r}")


if __name__ == "__main__":
    main()
