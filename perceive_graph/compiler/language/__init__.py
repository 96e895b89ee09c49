"""From YAML text to a `Definition`."""
