"""The tasks confirmation: the same questions to a model and its reference, and the answers that were lost."""
