"""KTO's mismatched pairs: each prompt of a batch with the completion of another of its rows."""

from rlhfjax.data.tokenizing.cutting import Cutter
from rlhfjax.data.tokenizing.sequences import Sequence

SWAPS_TRIED = 64  # bounds the search where most rows share one prompt


def mismatched(sequences: list[Sequence], cutter: Cutter) -> list[Sequence]:
    """Every completion is used once, and as far as the batch allows never after a prompt that it answers there."""
    prompts = [tuple(s.tokens[: s.prompt_length]) for s in sequences]
    completions = [tuple(s.tokens[s.prompt_length :]) for s in sequences]
    matched = set(zip(prompts, completions, strict=True))
    count = len(sequences)

    def clashes(row: int, donor: int) -> int:
        # A row's own completion is worse than a twin's, so that no swap ever brings it back.
        return 3 if row == donor else (prompts[row], completions[donor]) in matched

    donors = [(row + 1) % count for row in range(count)]
    for row in range(count):
        for other in ((row + ahead) % count for ahead in range(1, min(count, SWAPS_TRIED))):
            if not clashes(row, donors[row]):
                break
            mine, theirs = donors[row], donors[other]
            if clashes(row, theirs) + clashes(other, mine) < clashes(row, mine) + clashes(other, theirs):
                donors[row], donors[other] = theirs, mine

    def joined(own: Sequence, donor: Sequence) -> Sequence:
        prompt, completion = slice(own.prompt_length), slice(donor.prompt_length, None)
        whole = Sequence(own.tokens[prompt] + donor.tokens[completion], own.trained[prompt] + donor.trained[completion])
        return cutter(whole, donor.completion_length)

    return [joined(sequence, sequences[donor]) for sequence, donor in zip(sequences, donors, strict=True)]
