"""What a run would need of a TPU pod or of H100s, from the compiler and a model's config alone."""
