"""The learner: rollouts or batches in, new weights out. It knows no cache, text or tool."""
