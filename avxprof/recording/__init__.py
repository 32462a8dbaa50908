"""From a running workload to a saved Profile. `session` leads; the rest are its parts."""
