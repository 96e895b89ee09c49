"""The table that compares the variants of a spec."""
