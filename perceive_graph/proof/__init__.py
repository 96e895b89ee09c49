"""From clauses to verdicts. Never imports torch."""
