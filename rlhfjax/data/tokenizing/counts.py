"""What happened to the rows of a table, for its summary."""

from collections import Counter
from collections.abc import Iterable

WARNING_SHARE = 0.05
MOST_NOTES = 40  # a file can have a new unknown key in every row
UNUSED = "with the unused"


class Counts(Counter[str]):
    """The number of rows for each note, such as "dropped with nothing to train on"."""

    def __init__(self) -> None:
        super().__init__()
        self.has_conversations = False
        """Whether any row went through the chat template."""
        self._cut_prompts, self._longest, self._limit = 0, 0, ""
        self._budgets: Counter[int] = Counter()
        self._longest_completion = 0

    def add_notes(self, notes: Iterable[str]) -> None:
        """Those of one row."""
        for note in sorted(notes):
            is_crowded = note.startswith(UNUSED) and note not in self and len(self) >= MOST_NOTES
            self["with other unused keys" if is_crowded else note] += 1

    def add_cut_prompt(self, flag: str, needed: int) -> None:
        """A row whose prompt was cut or dropped, and would be whole with `needed` as the value of `flag`."""
        self._cut_prompts, self._longest, self._limit = self._cut_prompts + 1, max(self._longest, needed), flag

    def add_mismatched(self, budget: int, completion: int) -> None:
        """A KTO row. Any row's completion may come to stand in the `budget` of tokens that its prompt leaves."""
        self._budgets[budget] += 1
        self._longest_completion = max(self._longest_completion, completion)

    def notes(self) -> str:
        tight = sum(rows for budget, rows in self._budgets.items() if budget < self._longest_completion)
        notes = {**self, "whose mismatched row is cut where it gets a long completion": tight}
        return "".join(f"; {count:,} {what}" for what, count in notes.items() if count)

    def warning(self, rows: int) -> str:
        """Empty, unless many prompts were cut."""
        if self._cut_prompts < WARNING_SHARE * rows:
            return ""
        return (
            f"Warning: {self._cut_prompts:,} of {rows:,} prompts are too long, and were cut or dropped. "
            f"{self._limit} {self._longest} would fit them all."
        )
