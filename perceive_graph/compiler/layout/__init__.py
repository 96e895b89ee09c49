"""Which span may come next: the one automaton that binding, decoding and proofs read."""
