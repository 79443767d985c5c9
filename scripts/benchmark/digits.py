"""The reward of the "chat" workload. Unlike correctness, it differs within every group of a small model."""


def digit_share(prompts: list[str], responses: list[str]) -> list[float]:
    return [sum(character.isdigit() for character in text) / (len(text) or 1) for text in responses]
