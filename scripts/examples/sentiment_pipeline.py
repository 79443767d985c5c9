"""SFT, a reward model and PPO on sentences labelled 1 (positive) or 0, judged by a classifier that took no part.

    python scripts/examples/sentiment_pipeline.py --data sst2_train.jsonl --eval-data sst2_dev.jsonl

Rows have `text` and `label`. Running it again resumes.
"""

from pathlib import Path
from typing import Any

from common import SENTIMENT, flags, openers, read_rows
from datasets import Dataset

from rlhfjax import training

NEW_TOKENS, JUDGED = 16, 256


def pairs(rows: list[dict[str, Any]]) -> Dataset:
    """Any positive sentence is preferred to any negative one."""
    positive, negative = ([row["text"] for row in rows if row["label"] == label] for label in (1, 0))
    return Dataset.from_list(
        [{"prompt": "", "chosen": p, "rejected": n} for p, n in zip(positive, negative, strict=False)]
    )


def main() -> None:
    parser = flags(__doc__, "distilbert/distilgpt2", "sentiment")
    parser.add_argument("--eval-data", type=Path, required=True)
    arguments = parser.parse_args()
    rows, held_out = read_rows(arguments.data), read_rows(arguments.eval_data)
    sft, reward, ppo = (arguments.out / name for name in ("sft", "reward", "ppo"))

    training.train_sft(
        training.SFTSettings(model=arguments.model, data=arguments.data, out=sft, steps=30, learning_rate=1e-4)
    )
    reward_lines = training.train_reward(
        training.RewardSettings(
            model=sft,
            data=pairs(rows),
            eval_data=pairs(held_out),
            out=reward,
            steps=60,
            learning_rate=1e-4,
            schedule="linear",
            center_coef=0.01,
        )
    )
    ppo_lines = training.train_ppo(
        training.PPOSettings(
            model=sft,
            data=Dataset.from_dict({"text": openers(rows)}),
            reward=reward,
            out=ppo,
            steps=20,
            batch_size=32,
            minibatch_size=16,
            ppo_epochs=2,
            max_prompt_tokens=8,
            max_new_tokens=NEW_TOKENS,
            learning_rate=5e-5,
            kl_coef=0.05,
        )
    )

    print(
        f"Reward model: {reward_lines[-1]['eval_accuracy']:.1%} of held-out pairs. PPO: KL {ppo_lines[-1]['kl']:.1f}."
    )
    judge, prompts = training.ClassifierReward(SENTIMENT, "POSITIVE"), openers(held_out)[:JUDGED]
    for name, model in (("SFT", sft), ("PPO", ppo)):
        responses = training.generate_text(training.GenerateSettings(model=model, max_new_tokens=NEW_TOKENS), prompts)
        texts = [prompt + response for prompt, response in zip(prompts, responses, strict=True)]
        positive = judge.logits(texts).argmax(-1) == judge.label_index
        print(f"After {name}: the judge finds {positive.mean():.1%} of {len(texts)} positive, as in {texts[:3]}")


if __name__ == "__main__":
    main()
