"""One module a subcommand. Each defines `command`, which parses, calls and prints."""
