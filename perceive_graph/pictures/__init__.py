"""Pictures of specs and batches. Only `figure` and the panels behind it import matplotlib."""
