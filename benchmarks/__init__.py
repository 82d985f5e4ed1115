"""Races to a target in seconds, and measurements of what a step costs."""
