doc: StreamingLLM's sliding window, in which the first tokens stay visible as attention sinks.
extends: sliding_window
drop: [bounded_cache]

params:
  sinks: 4

rules:
  - text sees text causally where key.pos < sinks

checks:
  bounded_cache: text never sees text where key.pos >= sinks and key.pos <= query.pos - window
  sinks_stay: text reaches text within 1 layer where key.pos < sinks and key.pos < query.pos
