"""Functional modules: the heads or neurons that work together, and whether that is real."""
