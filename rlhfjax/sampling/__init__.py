"""The sampler: pure functions on slots, and a scheduler that does continuous batching. It knows no loss."""
