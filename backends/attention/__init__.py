"""The attention paths "dense" and "flex", and a guard that any path can use."""
