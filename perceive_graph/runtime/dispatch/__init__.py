"""From a call of `attend` to an attention path: checks, the choice, and compiled graphs."""
