"""Text for people and programs. Each module renders a value and analyses nothing."""
