"""What a spec means once its text is resolved. Masks and proofs both read this and nothing else."""
