"""Whole jobs as library functions. Only these write finished folders."""

from strata.workflows.conversion import convert_model
from strata.workflows.localization import localize

__all__ = ["convert_model", "localize"]
