"""From a Profile to the values that the reports show."""
