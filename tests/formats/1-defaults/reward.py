def letters(prompts, responses):
    return [text.count("e") for text in responses]
