doc: A patch sees its own frame, and its own place in earlier frames.
layout:
  - repeat: any
    of: [frame]
rules:
  - frame[i] sees frame[i]
  - frame[i] sees frame[<i] where key.offset == query.offset
checks:
  in_time: frame[i] never reaches frame[>i]
