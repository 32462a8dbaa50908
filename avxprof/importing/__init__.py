"""From perf's output to a Profile.

Both perf_data and text_file, which reads `perf script` text, feed the native collector. It numbers
the distinct places and stacks. Then join finds the files (binaries) and the code at each place,
stacks classes the stacks, and assemble puts the Profile together.
"""
