"""The optimizers that work on the exact Gauss-Newton matrix of a batch."""
