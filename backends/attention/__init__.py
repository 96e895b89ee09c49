"""Attention under a spec: the paths that run it, and the choice among them."""
