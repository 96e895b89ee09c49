"""The fused attention kernel for the CPU."""
