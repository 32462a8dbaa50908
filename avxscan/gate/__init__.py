"""The checks that can fail a build, and what is excused from them."""
