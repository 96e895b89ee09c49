layout:
  - prompt: {tags: [visual]}
  - question
  - repeat: 3
    of: [look: 1, think: 1]
  - answer: {generated: true}
groups:
  image: prompt.visual
rules:
  - prompt sees prompt causally
  - question sees question causally
  - look[i] sees prompt, question, think[i-1]
  - think[i] sees question, look[i]
  - answer sees question, think, answer causally
checks:
  bottleneck: answer never reaches image except via think
