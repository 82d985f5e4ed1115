"""Finds which parameters form which layers, and runs the model with taps on them."""
