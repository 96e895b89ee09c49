"""z3, and the threads in which it runs."""
