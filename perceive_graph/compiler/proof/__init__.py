"""What checks are decided with: the solver's view of a spec, and concrete sequences."""
