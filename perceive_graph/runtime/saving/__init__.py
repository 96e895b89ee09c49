"""Masks in files that hold only data."""
