doc: pi0's blocks, each of which sees itself and the earlier ones. A missing camera is padding.

layout: [images, language, state, actions]

groups:
  prefix: images, language

rules:
  - all sees prefix
  - state, actions sees state
  - actions sees actions

checks:
  cacheable_prefix: prefix never reaches state, actions
  cacheable_state: state never reaches actions
  grounded: actions reaches images within 1 layer
