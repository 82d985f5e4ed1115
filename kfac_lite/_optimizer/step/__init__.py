"""From the gradient to the step: momentum, preconditioning and length."""
