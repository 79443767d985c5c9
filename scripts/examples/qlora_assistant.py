"""QLoRA twice over one 4-bit base: SFT trains an adapter, and PPO trains it on, with the SFT model as its reference.

    python scripts/examples/qlora_assistant.py --data alpaca.json --prompts oasst_prompts.jsonl

`--data` holds instructions with answers, and `--prompts` one JSON string a line. The default reward likes cheerful
replies; pass a reward model as `--reward` to teach anything else. Running it again resumes.
"""

from pathlib import Path

from common import SENTIMENT, flags, read_rows, summarise
from datasets import Dataset

from rlhfjax import training

LONGEST_PROMPT = 100  # characters, so that the example suits a CPU
SYSTEM = {"role": "system", "content": "Be helpful."}


def main() -> None:
    parser = flags(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", "assistant")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--reward", default=SENTIMENT)
    arguments = parser.parse_args()
    sft, ppo = arguments.out / "sft", arguments.out / "ppo"
    training.train_sft(
        training.SFTSettings(
            model=arguments.model, data=arguments.data, out=sft, steps=10, batch_size=8, lora_rank=8, quantize="nf4"
        )
    )

    texts = [text for text in read_rows(arguments.prompts) if len(text) <= LONGEST_PROMPT]
    classifier = training.ClassifierReward(arguments.reward)
    settings = training.PPOSettings(
        model=sft / "adapter",
        data=Dataset.from_list([{"prompt": [SYSTEM, {"role": "user", "content": text}]} for text in texts]),
        reward=lambda prompts, responses: classifier([""] * len(responses), responses),
        out=ppo,
        steps=16,
        batch_size=16,
        ppo_epochs=2,
        max_prompt_tokens=40,
        max_new_tokens=12,
        learning_rate=1e-3,
        kl_coef=0.05,
    )
    summarise(training.train_ppo(settings))


if __name__ == "__main__":
    main()
