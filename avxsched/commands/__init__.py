"""One module for each subcommand of avxsched."""
