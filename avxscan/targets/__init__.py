"""From what the user names to the list of binaries to scan."""
