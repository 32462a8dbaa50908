"""The machine that avxkit runs on: its CPUs, its processes and its perf."""
