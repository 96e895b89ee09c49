doc: DuoAttention. Retrieval heads see the whole past, and streaming heads only sinks and a window.

params:
  window: {default: 256, min: 1}
  sinks: 64

layout:
  - text: {generated: true}

heads: [retrieval: 1, streaming: 3]

rules:
  - text sees text causally if retrieval
  - text sees text causally where query.pos - key.pos < window if streaming
  - text sees text causally where key.pos < sinks if streaming

checks:
  no_future: text never reaches later text
  whole_past: text reaches every text within 1 layer where key.pos < query.pos
