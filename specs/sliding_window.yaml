doc: Mistral's sliding window. A token sees the latest `window` tokens, itself included.

params:
  window: {default: 4096, min: 1}

layout:
  - text: {generated: true}

rules:
  - text sees text causally where key.pos > query.pos - window

checks:
  no_future: text never reaches later text
  bounded_cache: text never sees text where key.pos <= query.pos - window
