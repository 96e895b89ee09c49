"""From the tensors that callers hold to a `Batch`."""
