"""Checkpoints in and out: source families, plans, and folders that appear whole."""
