"""The `strata` command: one thin file for each subcommand."""
