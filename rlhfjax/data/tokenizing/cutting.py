"""Fitting the sequences of one row into --max-length."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlhfjax.data.reading.messages import Messages
from rlhfjax.data.tokenizing.counts import Counts
from rlhfjax.data.tokenizing.sequences import Sequence
from rlhfjax.data.tokenizing.shortening import SHORTENED, TOO_LONG, shortened
from rlhfjax.data.tokenizing.tokens import keep_end

END_CUT = "with the completion's end cut"


@dataclass(frozen=True)
class Cutter:
    """A completion that is cut gets no new ending, so that it is not trained as if it had ended."""

    max_length: int
    lead: int
    """Special tokens at the start, which a cut spares. If they fill the length, a prompt loses its end instead."""
    spares_prompts: bool = False
    """For chats, whose prompts cannot be cut by tokens."""
    closing: int = 0
    """Tokens that the caller adds after the cut, which --max-length must hold too."""

    def __call__(self, sequence: Sequence, completion_length: int) -> Sequence:
        """The prompt loses its start, down to a quarter of the length; only then does the completion lose its end."""
        split = sequence.prompt_length
        budget = split if self.spares_prompts else self._prompt_budget(completion_length)
        tokens, trained = ((keep_end(x[:split], budget, self.lead) + x[split:])[: self.max_length] for x in sequence)
        return Sequence(tokens, trained)

    def plain(self, whole: list[Sequence], counts: Counts) -> list[Sequence]:
        """Cuts by the longer completion, so that both sides of a pair keep the same prompt."""
        longest = max(len(sequence.tokens) for sequence in whole)
        if longest <= self.max_length and len({s.prompt_length for s in whole}) == 1:
            return whole
        cut = [self(sequence, max(s.completion_length for s in whole)) for sequence in whole]
        changes = list(zip(whole, cut, strict=True))
        if any(a.prompt_length > b.prompt_length for a, b in changes):
            counts[f"with the prompt's {'end' if self.lead >= self.max_length else 'start'} cut"] += 1
            counts.add_cut_prompt("--max-length", longest + self.closing)
        counts[END_CUT] += any(a.completion_length > b.completion_length for a, b in changes)
        return cut

    def chat(
        self,
        tokenizer: Any,
        prompt: Messages,
        whole: list[Sequence],
        measure: Callable[[Messages], int],
        encode: Callable[[Messages], list[Sequence]],
        counts: Counts,
    ) -> list[Sequence]:
        """The row with a prompt that is still a well-formed chat, or no sequences if none fits.

        `measure` counts the tokens of a prompt, and `encode` gives the row's sequences after one.
        """
        limit, longest = self.max_length, max(len(sequence.tokens) for sequence in whole)
        if longest <= limit:
            return whole
        length = max(sequence.prompt_length for sequence in whole)
        budget = self._prompt_budget(max(sequence.completion_length for sequence in whole))
        if length > budget:
            counts.add_cut_prompt("--max-length", longest + self.closing)
            # A system message may need more than the prompt's budget. The completion then gives up more of its end.
            for most in sorted({budget, max(budget, limit // 2), max(budget, 3 * limit // 4)}):
                messages = shortened(tokenizer, prompt, length, most, measure, self.lead >= limit)
                if messages is prompt:
                    break
                shorter = [] if messages is None else encode(messages)
                if shorter and all(sequence.prompt_length < limit for sequence in shorter):
                    whole = shorter
                    counts[SHORTENED] += 1
                    break
            else:
                counts[TOO_LONG] += 1
                return []
        counts[END_CUT] += any(len(sequence.tokens) > limit for sequence in whole)
        return [Sequence(tokens[:limit], trained[:limit]) for tokens, trained in whole]

    def _prompt_budget(self, completion_length: int) -> int:
        return max(self.max_length - completion_length, self.max_length // 4, 1)
