doc: BD3-LM's training mask. A noisy copy of the text comes first and shares ids with the clean one.

params:
  block: {default: 4, min: 1}

layout:
  - repeat: any
    of: [noisy: {length: block, advances: false, positions: token.pos}]
  - repeat: any
    of: [clean: block]

rules:
  - noisy[i] sees noisy[i], clean[<i]
  - clean[i] sees clean[<=i]

checks:
  targets_hidden: noisy[i] never reaches clean[>=i]
  blocks_apart: noisy[i] never reaches noisy[!=i]
  cacheable: clean never reaches noisy
