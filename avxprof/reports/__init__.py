"""Text, JSON, pictures and pprof. Each module renders a value and analyses nothing."""
