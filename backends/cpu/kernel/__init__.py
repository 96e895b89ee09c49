"""The kernel's source, in Numba. A child process compiles it; others import only `call`."""
