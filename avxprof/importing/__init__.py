"""From perf's output to a Profile.

perf_data has the native reader unwind a recording and number its distinct stacks. text_file does
the same for `perf script` text, with script_text and collector. From there the two share a way:
join finds the files (binaries) and the code at each address (spots), stacks classes the stacks,
and assemble puts the Profile together.
"""
