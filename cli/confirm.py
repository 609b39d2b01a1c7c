"""`strata confirm`."""

from strata import workflows
from strata.cli.confirming import confirming_command

confirm = confirming_command(workflows.confirm, "Confirm perplexity, recall and any graph adapter, in one report.")
