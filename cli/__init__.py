"""The `strata` command. Nothing here loads torch before a command has work to do."""
