layout: [image, text]
rules:
  - image sees image
  - text sees image
  - text sees text causally where key.pos % 3 == query.pos % 3
