"""Attention in pieces, for the vendor's kernels."""
