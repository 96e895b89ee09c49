doc: Llama 4's chunks, counted from the first valid token. Every fourth layer is global.

params:
  chunk: {default: 8192, min: 1}

layout:
  - text: {generated: true}

layers: [local: 3, global: 1]

rules:
  - text sees text causally where key.pos // chunk == query.pos // chunk if local
  - text sees text causally if not local

checks:
  no_future: text never reaches later text
  whole_past: text reaches text within 4 layers where key.pos < query.pos
