"""Confirmations: what a plan saves, and what it loses against the same weights with every head global."""
