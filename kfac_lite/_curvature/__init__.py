"""Estimates of curvature, and exact products with it."""
