"""Targets that a batch is lowered to. The compiler finds them through the registry."""
