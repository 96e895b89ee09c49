"""From clauses and tokens to the columns that back ends read. NumPy only, never torch."""
