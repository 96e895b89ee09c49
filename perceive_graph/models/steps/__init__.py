"""Runs a model on a few more rows at a time, with a key cache."""
