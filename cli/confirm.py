"""`strata confirm`."""

import strata
from strata.cli.confirming import confirming_command

confirm = confirming_command(strata.confirm, "Confirm perplexity, recall and any graph adapter, in one report.")
