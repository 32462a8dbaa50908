"""The Profile, and its file."""
