"""Text in, text out, from any model or run."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from rlhfjax.core.sections import section
from rlhfjax.data.batching.buckets import prompt_widths
from rlhfjax.data.reading.columns import ChatOptions
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.tokens import PromptTokenizer
from rlhfjax.errors import require, require_between, require_positive
from rlhfjax.models import Sampling
from rlhfjax.models.quantization import Quantization
from rlhfjax.parallel.devices import Dtype
from rlhfjax.recipes.defaults import ending_turns, response_tokens
from rlhfjax.runs.as_trained import as_trained
from rlhfjax.runs.machine import enable_compilation_cache
from rlhfjax.runs.saved_models import SavedModel
from rlhfjax.sampling import Request, Sampler, Weights
from rlhfjax.tasks.stop_texts import StopOptions, Vocabulary
from rlhfjax.tasks.text import decode_rows, token_ids


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(Sampling, StopOptions, ChatOptions):
    """Sample from a model or a run."""

    model: str | Path
    """A hub name, a model's folder, a PEFT adapter, a run folder or RUN/checkpoints/N."""
    max_new_tokens: int | None = None  # type: ignore[assignment]
    """The most tokens in a response. By default the run's, or else 512, within the model's context."""
    batch_size: int = 32
    """Rows at once. The samples do not depend on it."""
    seed: int = 0
    """Seeds the samples."""
    dtype: Dtype | None = None
    """The type of the matrix products. By default bfloat16 on an accelerator that has it, and else float32."""
    quantize: Quantization | None = None
    """Hold the blocks' matrices in 4 or 8 bits."""

    def __post_init__(self) -> None:
        super().__post_init__()
        StopOptions.__post_init__(self)
        require_positive(self, "batch_size")
        require_between(self, 0, 2**32 - 1, "seed")


def generate_text(settings: GenerateSettings, prompts: Sequence[str]) -> list[str]:
    """Loads `settings.model`, and samples one response for each prompt."""
    require(len(prompts) and not isinstance(prompts, str), "Prompts must be a list of one or more texts.")
    return Generator(settings).texts(prompts)


class Generator:
    """A loaded model. Its `settings` have the rendering that its run had, or that suits it."""

    def __init__(self, settings: GenerateSettings) -> None:
        enable_compilation_cache()
        saved = SavedModel(settings.model)
        model, self.params = saved.policy(settings.dtype, settings.quantize, None)
        self.settings, self.trained_tokens = as_trained(settings, saved, model)
        self.model = ending_turns(model, self.settings)
        self._stop = Vocabulary(self.model).stop(self.settings.stop)
        self.renderer = Renderer.for_data(model.tokenizer, self.settings)

    @property
    def answers(self) -> bool:
        """Whether a response answers its prompt, and does not continue it."""
        return bool(self.settings.chat or self.settings.system_prompt or self.model.config.is_encoder_decoder)

    def fit_responses_to(self, longest_prompt: int) -> None:
        tokens = response_tokens(self.settings, self.model.network.max_positions, longest_prompt, self.trained_tokens)
        self.settings = dataclasses.replace(self.settings, max_new_tokens=tokens)
        self._sampler = Sampler(self.model.network, section(self.settings, Sampling))

    def texts(self, prompts: Sequence[str]) -> list[str]:
        tokenizer, system = self.model.tokenizer, {"role": "system", "content": self.settings.system_prompt}
        contents = ([system, {"role": "user", "content": text}] if system["content"] else text for text in prompts)
        texts = [self.renderer.prompt("--prompt", content) for content in contents]
        rows = PromptTokenizer(tokenizer)(texts)
        lengths = np.array([len(row) for row in rows])
        self.fit_responses_to(int(lengths.max()))
        return [text for batch in self.batches(lengths, lambda places: [rows[i] for i in places]) for text, _ in batch]

    def batches(
        self, lengths: np.ndarray, prompts_at: Callable[[np.ndarray], list[list[int]]], samples: int = 1
    ) -> Iterator[list[tuple[str, bool]]]:
        """That many responses to each prompt, in order. `lengths` are the prompts', and `prompts_at` gives tokens."""
        total = len(lengths) * samples
        size = min(self.settings.batch_size, total)
        widths = prompt_widths(lengths, max(size // samples, 1), self.settings.max_new_tokens)
        for start in range(0, total, size):
            indices = np.minimum(start + np.arange(size), total - 1)
            rows = indices // samples
            width = next(width for width in widths if width >= lengths[rows].max())
            yield self.sample(prompts_at(rows), indices, width, math.gcd(size, samples))[: total - start]

    def sample(self, rows: list[list[int]], indices: np.ndarray, width: int, group: int) -> list[tuple[str, bool]]:
        """Each response, and whether it ended. It is keyed by its index among all the responses."""
        keys = np.asarray(jax.vmap(jax.random.fold_in, (None, 0))(jax.random.PRNGKey(self.settings.seed), indices))
        requests = [
            Request(*row, self._sampler.sampling.max_new_tokens, stop=self._stop)
            for row in zip(rows, keys, strict=True)
        ]
        found = self._sampler.sample(Weights(self.params), requests, width, group)
        texts = decode_rows(self.model.tokenizer, token_ids(found)).responses
        return [(text, x.ended) for text, x in zip(texts, found, strict=True)]
