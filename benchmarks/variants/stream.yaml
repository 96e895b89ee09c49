doc: Sound comes in chunks, with one chunk of look-ahead, and older chunks live on as memory.
layout:
  - repeat: any
    of: [sound, memory]
rules:
  - sound[i] sees sound where key.index >= query.index - 2 and key.index <= query.index + 1
  - sound[i] sees memory[<i]
  - memory[i] sees sound[i], memory[<=i]
checks:
  look_ahead: sound[i] never sees sound[>i+1]
