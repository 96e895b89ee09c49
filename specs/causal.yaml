doc: Every token sees those before it, as in GPT and Llama.

layout:
  - text: {generated: true}

rules:
  - text sees text causally

checks:
  no_future: text never reaches later text
  whole_past: text reaches text within 1 layer where key.pos < query.pos
