doc: A token sees its own chunk, and the last four tokens of every earlier chunk.
layout:
  - text: {generated: true}
rules:
  - text sees text causally where key.pos // 64 == query.pos // 64
  - text sees text causally where key.pos % 64 >= 60
checks:
  no_future: all never reaches later all
