"""The dense mask, and two ways to write it in host memory."""
