"""What the optimizers keep between steps, and how a stored state is opened."""
