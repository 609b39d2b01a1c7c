"""Which heads to make local: the audit, and the selection from it."""
