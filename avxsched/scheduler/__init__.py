"""The sched_ext scheduler in bpf/, its loader in src/, and the Python that talks to them."""
