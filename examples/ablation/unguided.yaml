doc: The latents do not read the question, so they must carry the whole picture.
extends: perceive_deliberate

drop:
  - latent sees question

checks:
  unguided: latent never reaches question
