doc: >-
  LOOK/THINK over any number of turns. LOOK reads its turn's image, THINK digests one LOOK, and an
  answer reads the text and every THINK so far.

params:
  pairs: {default: 4, min: 1}

layout:
  - repeat: any
    of:
      - image
      - question
      - {repeat: pairs, of: [look: 1, think: 1]}
      - answer: {generated: true}

rules:
  - image[t] sees image[t] causally
  - question, answer sees question, answer causally
  - look[t, i] sees image[t], question[t], think[t, i-1]
  - think[t, i] sees question[t], look[t, i]
  - answer[t] sees think[<=t]

checks:
  bottleneck: answer never reaches image except via think
  own_turn: answer[t] never reaches image[t] except via think[t]
  clean_question: question[t] never reaches image[>=t]
  grounded: answer[t] reaches every image[<=t] within 3 layers
  no_future: all never reaches later all
