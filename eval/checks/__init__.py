"""The checks of a verdict, one to a file."""
