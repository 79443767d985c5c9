"""`rlhfjax demo`: `rlhfjax ppo` with settings that show a result in minutes, and samples from before and after."""

from dataclasses import dataclass
from pathlib import Path

from rlhfjax.data.reading.sources import Source
from rlhfjax.errors import require
from rlhfjax.reports.console import printable, say
from rlhfjax.rewards.options import is_function
from rlhfjax.training import ClassifierReward, GenerateSettings, PPOSettings, generate_text, train_ppo

OPENERS = Path(__file__).parent / "openers"
SAMPLES_EACH, SHOWN = 2, 6


@dataclass(frozen=True, kw_only=True)
class DemoSettings(PPOSettings):
    """Teach distilgpt2 to write positive reviews. Takes the flags of `rlhfjax ppo`."""

    model: str | Path = "distilbert/distilgpt2"
    data: Source = str(OPENERS / "train.txt")
    reward: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    out: str | Path = "runs/demo"
    steps: int | None = 22
    batch_size: int = 32
    minibatch_size: int | None = 16
    ppo_epochs: int = 2
    max_prompt_tokens: int | None = 8
    max_new_tokens: int = 16
    min_new_tokens: int = 16
    """Or the policy would learn to stop after one kind word."""
    learning_rate: float | None = 5e-5
    kl_coef: float = 0.2

    def __post_init__(self) -> None:
        object.__setattr__(self, "min_new_tokens", min(self.min_new_tokens, self.max_new_tokens))
        super().__post_init__()


def run_demo(settings: DemoSettings) -> None:
    # Checked first, and not kept: its memory is better spent on training.
    require(len(settings.reward_sources) == 1, "The demo takes one --reward. Use rlhfjax ppo.")
    is_judge = (
        not is_function(settings.reward) and len(ClassifierReward(settings.reward, settings.reward_label).labels) > 1
    )
    require(is_judge, "The demo counts positive samples, so its --reward needs two labels or more. Use rlhfjax ppo.")
    train_ppo(settings)
    say("Sampling from held-out openers, before and after.")
    openers = (OPENERS / "held_out.txt").read_text("utf-8").splitlines() * SAMPLES_EACH
    judge = ClassifierReward(settings.reward, settings.reward_label)
    for title, model in (("Before", settings.model), ("After", settings.out)):
        sampling = GenerateSettings(
            model=model,
            max_new_tokens=settings.max_new_tokens,
            min_new_tokens=settings.min_new_tokens,
            seed=settings.seed,
        )
        texts = [opener + response for opener, response in zip(openers, generate_text(sampling, openers), strict=True)]
        positive = judge.logits(texts).argmax(-1) == judge.label_index
        print(f"\n{title}: {positive.mean():.0%} of {len(texts)} samples are {judge.labels[judge.label_index].lower()}")
        for text, verdict in zip(texts[:SHOWN], positive, strict=False):
            print(f"  {'+' if verdict else '-'} {printable(' '.join(text.split()))}")
