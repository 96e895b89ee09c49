doc: A dilated window in both directions, and scattered tokens that see and are seen by all.
layout:
  - text: {tags: [landmark]}
rules:
  - text sees text where key.pos >= query.pos - 128 and key.pos <= query.pos + 128 and key.pos % 2 == query.pos % 2
  - text sees text.landmark
  - text.landmark sees text
checks:
  local: text.!landmark never sees text.!landmark where key.pos > query.pos + 128
