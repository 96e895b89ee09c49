doc: No LOOK row reads the prompt, so the answer can know nothing of the picture.
extends: perceive_deliberate

drop:
  - look[0] sees prompt
  - look[>0] sees prompt if late_visual

checks:
  blind: answer never reaches image

breaks: [grounded]
