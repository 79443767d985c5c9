"""Files to rows to fixed-shape token batches. Internal: reach it through the settings of `rlhfjax.training`."""
