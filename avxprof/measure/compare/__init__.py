"""Times a command with and without each remedy, and says which differences are real."""
