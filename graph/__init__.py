"""The graph heads outside the model: their programs, the semantic cases, and their adapter's training."""
