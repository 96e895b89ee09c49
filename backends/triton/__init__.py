"""Block lists for Triton kernels, and the kernels that read them."""
