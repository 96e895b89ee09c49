doc: >-
  A chat with tools. A turn begins with a user's message, and a tool's result is seen only in its own
  turn, so that it can then leave the cache. Every message of the assistant has a header.

layout:
  - system
  - repeat: any
    of:
      - user: {min: 1}
      - mix: [tool, [header: {min: 1}, assistant: {generated: true}]]

groups:
  reply: header, assistant

rules:
  - all sees all except tool causally
  - tool[t], reply[t] sees tool[t] causally

checks:
  current_results: all[t] never sees tool[!=t]
  through_replies: all[t] never reaches tool[<t] except via reply
  results_arrive: assistant[t] reaches every tool[t] within 1 layer where key.pos < query.pos
  no_future: all never reaches later all
