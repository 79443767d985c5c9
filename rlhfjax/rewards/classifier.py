"""A sequence classifier as a reward on text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from rlhfjax.core.protocols import Params
from rlhfjax.data.reading.messages import Content
from rlhfjax.data.tokenizing.reward_text import REWARD_TEXT_KEY, RewardFormat, RewardText, check_reward_text
from rlhfjax.data.tokenizing.tokens import keep_end, pad, special_counts
from rlhfjax.errors import UserError
from rlhfjax.hub import Pretrained, load_classifier
from rlhfjax.hub.files import BASE_STORAGE, Checkpoint
from rlhfjax.models import Classifier
from rlhfjax.parallel.digests import arrays_digest
from rlhfjax.parallel.hosts import all_gather_hosts
from rlhfjax.parallel.mesh import on_mesh
from rlhfjax.parallel.rows import to_devices, to_host, wait_on_cpu
from rlhfjax.parallel.shards import by_shard
from rlhfjax.rewards.responses import Sampled

NARROWEST, WIDEST_USUAL = 32, 1024


def widths(limit: int) -> list[int]:
    return sorted({min(NARROWEST << i, limit) for i in range(limit.bit_length())})


def rows_per_device(width: int) -> int:
    """In one call of a sharded classifier."""
    return max(2 * WIDEST_USUAL // width, 1)


def sharded_scorer(classifier: Classifier, mesh: Mesh) -> Any:
    def logits(params: Params, rows: tuple[jax.Array, jax.Array]) -> jax.Array:
        return by_shard(
            lambda usable, own: classifier.logits(usable, own[0], own[1], None), params, rows, classifier.logits
        )

    return on_mesh(logits, mesh)


class ClassifierReward:
    """Scores a prompt and its response with the logit of `label`, in float32.

    `label` may be left out if the classifier has only one, or one called "positive". `text` is the form of text that
    it reads, as in `--reward-text`; by default, the one that it was trained on. A text too long for the classifier
    loses its start, and `truncated` counts those of the last call. On a `mesh` the classifier is sharded, and every
    host must call it at once, each with as many texts of its own.
    """

    def __init__(
        self, name: str | Path, label: str | None = None, *, mesh: Mesh | None = None, text: RewardText | None = None
    ) -> None:
        check_reward_text(text)
        # In float32 on every device, so that scores do not depend on the type that a run trains in.
        self._model, self._params = load_classifier(name, dtype="float32", storage="checkpoint", mesh=mesh)
        self._format = RewardFormat(self._model.tokenizer, text or _trained_form(name, self._model))
        self._mesh = mesh
        self._sharded: Any = None if mesh is None else sharded_scorer(self._model.network, mesh)
        self.labels = self._model.network.labels
        self.label_index = _label_index(str(name), self.labels, label)
        self.digest = arrays_digest(self._params)
        self.truncated = 0
        self._lead, _ = special_counts(self._model.tokenizer)
        limit = self._model.network.max_positions
        # Small calls waste little on a last, half-empty one; an accelerator needs large ones.
        device = jax.local_devices()[0] if mesh is None else mesh.devices.flat[0]
        self._budget = min(limit, WIDEST_USUAL) * (1 if device.platform == "cpu" else 16)
        self._programs: dict[int, Any] = {}
        self._widths = widths(limit)

    def __call__(self, prompts: Sequence[Content], responses: Sequence[Content]) -> np.ndarray:
        """Each prompt and response is text, or a list of messages."""
        return self._scores(prompts, responses, [{}] * len(prompts))

    def of_sampled(self, batch: Sampled, separator: str) -> np.ndarray:
        """`separator` stands between a prompt and a response that are joined as text."""
        texts = batch.texts if self._format.form == "stripped" else batch.tagged
        if self._format.form != "chat":
            texts = texts._replace(prompts=[prompt + separator for prompt in texts.prompts])
        prompts, replies = texts if self._format.form == "stripped" else batch.prompts_and_replies(texts)
        return self._scores(prompts, replies, batch.template_options)

    def _scores(self, prompts: Sequence[Content], replies: Sequence[Content], options: list[Any]) -> np.ndarray:
        # Beside an empty prompt, a response is a whole text that its caller has prepared.
        texts = [
            reply if prompt == "" and isinstance(reply, str) else self._format.text("--reward", prompt, reply, own)
            for prompt, reply, own in zip(prompts, replies, options, strict=True)
        ]
        return self.logits(texts)[:, self.label_index]

    def logits(self, texts: Sequence[str]) -> np.ndarray:
        """`[len(texts), len(labels)]`, of texts as they are."""
        whole, limit = self._format.tokens(texts) if len(texts) else [], self._widths[-1]
        self.truncated = sum(len(row) > limit for row in whole)
        rows = [keep_end(row, limit, self._lead) for row in whole]
        return self._packed_logits(rows) if self._mesh is None else self._sharded_logits(rows, self._mesh)

    def _sharded_logits(self, rows: list[list[int]], mesh: Mesh) -> np.ndarray:
        longest, count = all_gather_hosts(np.array([[max(map(len, rows), default=0), len(rows)]])).max(0).tolist()
        width, devices = next(width for width in self._widths if width >= longest), len(mesh.local_devices)
        size = devices * min(rows_per_device(width), -(-count // devices))
        filled = rows + [[]] * (count + -count % size - len(rows))
        calls = [to_devices(pad(filled[start : start + size], width), mesh) for start in range(0, count, size)]
        return np.concatenate(to_host([wait_on_cpu(self._sharded(self._params, call)) for call in calls]))[: len(rows)]

    def _packed_logits(self, rows: list[list[int]]) -> np.ndarray:
        for width in self._widths:  # at the first call, so that only a very long text can stall a run later
            if width <= WIDEST_USUAL:
                self._program(width)
        calls = []
        for width, group in self._groups([len(row) for row in rows]):
            filler: list[list[int]] = [[]] * (self._rows(width) - len(group))
            calls.append((group, self._program(width)(self._params, *pad([rows[i] for i in group] + filler, width))))
        logits = np.empty((len(rows), len(self.labels)), np.float32)
        for group, result in calls:
            logits[group] = np.asarray(result)[: len(group)]
        return logits

    def _rows(self, width: int) -> int:
        """As many as fit the budget if each is just too long for the next narrower width."""
        return max(self._budget, width) // (width // 2 + 1)

    def _groups(self, lengths: list[int]) -> list[tuple[int, list[int]]]:
        """The texts of each call, longest first, and the width that the call needs."""
        groups: list[tuple[int, list[int]]] = []
        free = 0
        for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
            if lengths[index] > free or len(groups[-1][1]) == self._rows(groups[-1][0]):
                groups.append((next(width for width in self._widths if width >= lengths[index]), []))
                free = max(self._budget, groups[-1][0])
            groups[-1][1].append(index)
            free -= lengths[index]
        return groups

    def _program(self, width: int) -> Any:
        if width not in self._programs:
            shape, jitted = (self._rows(width), width), jax.jit(self._model.network.logits, static_argnums=3)
            arguments = np.zeros(shape, np.int32), np.zeros(shape, bool), max(self._budget, width)
            self._programs[width] = jitted.lower(self._params, *arguments).compile()
        return self._programs[width]


def _trained_form(name: str | Path, model: Pretrained[Classifier]) -> RewardText:
    if recorded := model.tokenizer.init_kwargs.get(REWARD_TEXT_KEY):
        return recorded
    if not model.tokenizer.chat_template:
        return "stripped"
    # Our first exports recorded no form, and were trained on stripped text. These are their marks.
    files = Checkpoint(name)
    saved, is_float32 = files.json("tokenizer_config.json"), files.json("config.json").get("dtype") == "float32"
    has_our_settings = is_float32 and saved.get("truncation_side") == "left" and "is_local" in saved
    return "stripped" if has_our_settings or files.has(BASE_STORAGE) or model.network.labels == ("REWARD",) else "chat"


def _label_index(name: str, labels: tuple[str, ...], label: str | None) -> int:
    if label is None and len(labels) == 1:
        return 0
    if label in labels:
        return labels.index(label)
    matches = [i for i, known in enumerate(labels) if known.casefold() == (label or "positive").casefold()]
    if len(matches) != 1:
        problem = "several labels" if label is None else f"no label {label!r}"
        raise UserError(f"{name} has {problem}. Pass --reward-label with one of: {', '.join(labels)}.")
    return matches[0]
