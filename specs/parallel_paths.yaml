doc: >-
  Multiverse's rounds of parallel reasoning. The branches of a round do not see each other and share
  their positions. The merge sees them all, and its positions resume after the longest.

layout:
  - prompt
  - repeat: any
    of:
      - {repeat: any, of: [branch: {advances: together}]}
      - merge: {min: 1}

rules:
  - prompt, merge sees all causally
  - branch[t, i] sees prompt, merge[<t], branch[<t], branch[t, i] causally

checks:
  branches_apart: branch[t, i] never reaches branch[t, !=i]
  all_merge: merge[t] reaches every branch[<=t] within 1 layer
  no_future: all never reaches later all
