doc: A chat in which near heads see a window, and far heads all that was asked and their own reply.
layout:
  - system
  - repeat: any
    of: [user: {min: 1}, assistant: {generated: true}]
heads: [near: 3, far: 1]
rules:
  - all sees all causally where query.pos - key.pos < 96 if near
  - all sees system, user causally if far
  - assistant[i] sees assistant[i] causally if far
checks:
  no_future: all never reaches later all
