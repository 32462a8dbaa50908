"""The C runtime that serves the marks in a program, and the Python that sets it up."""
