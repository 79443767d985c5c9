"""PPO on an encoder-decoder, with batched top-k sampling: Flan-T5 learns to review films kindly.

    python scripts/examples/t5_sentiment.py --data sst2_train.jsonl

Rows have `text`. Running it again resumes.
"""

from common import SENTIMENT, flags, openers, read_rows, summarise
from datasets import Dataset

from rlhfjax import training


def main() -> None:
    arguments = flags(__doc__, "google/flan-t5-small", "t5").parse_args()
    classifier = training.ClassifierReward(SENTIMENT)
    prompts = [f"Write a movie review: {opener}" for opener in openers(read_rows(arguments.data))]
    settings = training.PPOSettings(
        model=arguments.model,
        data=Dataset.from_dict({"prompt": prompts}),
        reward=lambda prompts, responses: classifier([""] * len(responses), responses),
        out=arguments.out,
        steps=20,
        batch_size=32,
        minibatch_size=16,
        ppo_epochs=2,
        max_prompt_tokens=16,
        max_new_tokens=12,
        top_k=50,
        learning_rate=1e-4,
        kl_coef=0.05,
    )
    summarise(training.train_ppo(settings))


if __name__ == "__main__":
    main()
