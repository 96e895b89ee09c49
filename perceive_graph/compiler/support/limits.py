"""Sizes past which input is refused. docs/limits.md lists them for users."""

FILE_BYTES = 256 * 1024
YAML_DEPTH = 24
YAML_VALUES = 50_000  # counted with aliases expanded
EXTENDS_DEPTH = 32
EXPRESSION_DEPTH = 48
EXPRESSION_SIZE = 2_000  # operators, with groups expanded
INTEGER = 2**31 - 1
SEGMENTS = 256
NESTING = 4  # repeats and mixes around one segment
RULES = 2_000
CHECKS = 1_000
CLAUSES_PER_RULE = 256
LAYER_PATTERN = 256  # heads too
REPEAT_COUNT = 1_000_000
BATCH_TOKENS = 2**28
DENSE_BYTES = 2**34
KEY_INTERVALS = 2**25
GRAPH_EDGES = 2_000_000
WITNESS_TOKENS = 2**21
WITNESS_SPANS = 2**16
SEARCHED_CELLS = 2**30
SEARCHED_SOURCES = 2**17
