"""`avxprof run`: a command under the tracer, as another CPU."""
