"""From perf's output to a Profile.

perf_data runs `perf script` and script_text parses what it prints. collector numbers the distinct
stacks. join finds their files (binaries, scans) and the code at each address (spots). stacks
classes them, and assemble puts the Profile together.
"""
