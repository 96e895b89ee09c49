doc: >-
  Prefix sharing for DPO, equal to one run per branch. Move the prompt's last token to the head of
  each branch, so that the branch owns the row that predicts its first token.

layout:
  - prompt
  - repeat: any
    of: [branch: {advances: false}]

rules:
  - all sees prompt causally
  - branch[i] sees branch[i] causally

checks:
  branches_apart: branch[i] never reaches branch[!=i]
  whole_prompt: branch reaches prompt within 1 layer
  no_future: all never reaches later all
