"""Prints a spec as a short module of plain torch."""
