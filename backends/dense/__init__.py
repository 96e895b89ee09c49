"""The dense mask: the plain formula, and two faster ways to write it in host memory."""
