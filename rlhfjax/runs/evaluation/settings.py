"""What `rlhfjax eval` is told. Each field is also a command-line flag."""

import math
from dataclasses import dataclass
from pathlib import Path

from rlhfjax.data.reading.sources import Source
from rlhfjax.errors import require, require_between, require_not_negative, require_positive
from rlhfjax.models.quantization import Quantization
from rlhfjax.parallel.devices import Dtype
from rlhfjax.recipes.loading import ModelOptions
from rlhfjax.sampling import Sampling
from rlhfjax.tasks.options import TaskOptions


@dataclass(frozen=True, kw_only=True)
class _Subjects:
    model: str | Path | tuple[str | Path, ...] | list[str | Path]
    """A hub name, a model's folder, a PEFT adapter, a run folder or RUN/checkpoints/N. Give several to compare each
    with the first."""
    data: Source
    """Prompts for --reward, --tools, --environment or --agent; or else pairs, labelled completions or completions."""


@dataclass(frozen=True, kw_only=True)
class EvalSettings(Sampling, TaskOptions, _Subjects):
    """Evaluate models, runs or checkpoints on held-out data, and compare them."""

    max_new_tokens: int | None = None  # type: ignore[assignment]
    """The most tokens in a response. By default the run's, or else 512 (2048 for an episode), within the context."""
    samples: int = 4
    """Sampled responses per prompt, besides the greedy one; 0 evaluates greedy responses only."""
    pass_threshold: tuple[str | float, ...] | str | float = ()
    """For pass@k of a reward with partial credit: the least score that passes. NAME=SCORE sets it for one reward, as
    in math=1, or for a figure that a reward logs, as in tests/share=0.9. It may list several."""
    reference: str | Path | None = None
    """For a policy on preference data: the model that log-ratios are taken against. By default, the one that the run
    started from."""
    max_length: int | None = None
    """Without a reward: the most tokens of prompt and completion together. By default, as in training."""
    batch_size: int = 32
    """Rows at once, over all devices. The samples do not depend on it."""
    seed: int = 0
    """Seeds the samples."""
    dtype: Dtype | None = None
    """The type of the matrix products. By default bfloat16 on an accelerator that has it, and else float32."""
    quantize: Quantization | None = None
    """Hold the blocks' matrices in 4 or 8 bits."""
    mesh: str | None = None
    """Shard the model, as in fsdp=4,tensor=2. With none, every device holds it whole."""

    def __post_init__(self) -> None:
        Sampling.__post_init__(self)
        TaskOptions.__post_init__(self)
        ModelOptions(dtype=self.dtype, quantize=self.quantize)
        require(self.model_names, "Give at least one --model.")
        require_not_negative(self, "samples")
        require_positive(self, "batch_size", "max_length")
        require_between(self, 0, 2**32 - 1, "seed")
        require(
            self.temperature > 0 or not self.samples,
            "Greedy responses are always evaluated. For those alone, give --samples 0 in place of --temperature 0.",
        )
        require(
            not (self.samples_responses and (self.reference or self.max_length)),
            "--reference and --max-length are for data that holds its own completions. Leave them out, or leave out "
            "--reward, --tools, --environment and --agent.",
        )
        require(
            not self.pass_thresholds or (self.samples and self.samples_responses),
            "--pass-threshold is for pass@k, which needs a reward and --samples above 0.",
        )

    @property
    def pass_thresholds(self) -> dict[str, float]:
        """By the name of the figure: "reward" for the sum, and "reward/NAME" for a part."""
        given, thresholds = self.pass_threshold, {}
        for word in map(str, given if isinstance(given, list | tuple) else [given]):
            name, _, score = word.rpartition("=")
            try:
                least = float(score)
            except ValueError:
                least = math.nan
            require(math.isfinite(least), f"--pass-threshold must be a score or NAME=SCORE, not {word!r}.")
            thresholds["reward" if name in ("", "reward") else f"reward/{name.removeprefix('reward/')}"] = least
        return thresholds

    @property
    def model_names(self) -> list[str]:
        return [str(name) for name in (self.model if isinstance(self.model, list | tuple) else [self.model])]

    @property
    def samples_responses(self) -> bool:
        return bool(self.reward or self.has_episodes)
