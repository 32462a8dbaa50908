"""From a profile and its binaries to call sites. `choose` leads."""
