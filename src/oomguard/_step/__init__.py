"""One training step: slice and merge, loss weights, rollback, finishing in place."""
