"""Whole jobs as functions: the options, loading and reporting that they share, and then one file for each command."""
