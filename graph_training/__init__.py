"""Graph heads: which programs they get, and the training of their adapter."""
