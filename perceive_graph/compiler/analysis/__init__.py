"""Questions about a spec that build on its proofs: graphs, warnings, differences and audits."""
