extends: perceive_deliberate

rules:
  - question sees prompt
