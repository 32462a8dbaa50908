"""--baseline: where the old side comes from, and how it differs from the new."""
