doc: Turns in any order. Scratch work is private to its own span and to the replies.
layout:
  - system
  - mix: [user, scratch, reply: {generated: true}]
rules:
  - all sees system, user causally
  - user, reply sees reply causally
  - scratch[i] sees scratch[i] causally
  - reply sees scratch causally
checks:
  private: user never sees scratch
  no_future: all never reaches later all
