"""From perf's output to a Profile.

perf_data reads perf.data, and text_file reads `perf script` text. Both number the distinct places
and stacks. Then join finds the files (binaries) and the code at each place, and assemble classes
the stacks and puts the Profile together.
"""
