"""A key and value cache that holds only what later tokens can see."""
