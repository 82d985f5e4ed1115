"""Runnable examples. Start one with `python -m examples.NAME` from a checkout."""
