"""Writes a spec as one module that runs without this package. docs/codegen.md tells how."""
