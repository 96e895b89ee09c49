doc: PaliGemma's prefix LM. The prefix is bidirectional, the suffix causal, and ids count from 1.

layout:
  - prefix: {positions: token.pos + 1}
  - suffix: {generated: true, positions: token.pos + 1}

rules:
  - all sees prefix
  - suffix sees suffix causally

checks:
  labels_stay_out: prefix never reaches suffix
  no_future: suffix never reaches later suffix
