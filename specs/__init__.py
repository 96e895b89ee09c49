"""The bundled library: one YAML file per spec."""
