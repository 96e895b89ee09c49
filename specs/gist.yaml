doc: Gist tokens and VoCo-LLaMA. Whatever follows the gist gets the prompt only through it.

layout:
  - prompt
  - gist: {min: 1}
  - output: {generated: true}

rules:
  - prompt, gist sees prompt causally
  - gist, output sees gist, output causally

checks:
  bottleneck: output never reaches prompt except via gist
  prompt_arrives: output reaches prompt within 2 layers
  no_future: all never reaches later all
