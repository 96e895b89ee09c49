doc: Passages are read apart, and the answer reads only their digests.
layout:
  - question
  - repeat: any
    of: [passage, digest: {min: 1}]
  - answer: {generated: true}
rules:
  - all sees question causally
  - passage[i] sees passage[i] causally
  - digest[i] sees passage[i], digest[i] causally
  - answer sees digest, answer causally
checks:
  digested: answer never reaches passage except via digest
  apart: passage[i] never reaches passage[!=i]
