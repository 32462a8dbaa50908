"""What the four commands share. Nothing in it is public."""

VERSION = "0.1.0"
