"""A static table of each parameter's block, rule, shapes and bytes."""
