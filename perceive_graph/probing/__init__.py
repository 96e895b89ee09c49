"""Tests a spec's `never` claims on a running model, which may mix tokens in ways of its own."""
