"""The attention paths "dense" and "flex", and the checks and guard that any path can use."""
