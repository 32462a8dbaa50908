"""What annotate says on stderr."""
