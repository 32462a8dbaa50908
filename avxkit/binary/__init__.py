"""The native core's face: what a binary holds, and the files that belong to it."""
