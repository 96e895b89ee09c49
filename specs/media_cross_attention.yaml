doc: >-
  Flamingo's cross-attention, with text as queries and images as keys. Text sees the latest image
  before it; where text comes first, image[0] is empty.

layout:
  - repeat: any
    of: [image, text: {generated: true}]

rules:
  - text[i] sees image[i]

self_edges: false

checks:
  no_later_image: text never reaches later image
  latest_image: text[i] reaches image[i] within 1 layer
