"""The defaults that both an option and the library below it need. They stand apart so that help loads no torch."""

# Confirming
MIN_DOCUMENTS = 8  # for an interval, and so for a verdict
DEFAULT_MARGIN = 1.03
SHRINK_MARGIN = 1.015  # a search goes near its margin, where most plans of a given size stay far from theirs
KL_DOCUMENTS = 8
DEFAULT_CASES = 2000
MIN_QUESTIONS = 16
REPLY_TOKENS = 32  # beyond a known answer
PROMPT_REPLY_TOKENS = 96  # to a prompt that has none
LONG_REPLY_TOKENS = 320  # of free generation
THINKING_TOKENS = 8192

# Choosing heads
DEFAULT_FRACTION = 0.25
# Above the 0.95 that a verdict needs, since this is held against an estimate.
DEFAULT_MIN_RECALL = 0.97
DEFAULT_POOL = 32
CALIBRATION_QUESTIONS = 96
ROUNDS, ROUNDS_ABOVE = 3, 0.4  # of estimates, for a plan with more than this share of local heads
DEFAULT_TIME_LIMIT = 60.0
RELEASE_POOL, RELEASE_TRIPLES = 118, 128

# Training a graph adapter
TRAINING_CASES = 4000

# Functional modules
NORMALIZATION = "cosine"
COLLINEAR = 0.9999
MIN_CLUSTERS, MAX_CLUSTERS = 2, 32
STARTS = 5
BOOTSTRAPS = 12
TOGETHER = 0.8
MIN_SIZE = 2
MAX_SHARE = 0.5
SIGNIFICANCE = 0.05
SPLIT_ATOMS = 32
MAX_EXPONENT = 3
CAUSAL_DOCUMENTS = 16
RANDOM_SETS = 2
