doc: Tokens are predicted in a random order, so each sees those that come earlier in that order.
layout:
  - text: {attrs: [turn]}
rules:
  - text sees text where key.turn < query.turn
checks:
  in_turn: text never reaches text where key.turn >= query.turn
