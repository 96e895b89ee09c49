"""Masks in the formats of other people's kernels."""
