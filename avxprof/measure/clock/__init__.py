"""Measures what wide code does to the frequency of this machine, with no counters."""
