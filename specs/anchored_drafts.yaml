doc: DFlash's drafts, which see themselves and the context before their anchor. Context is only keys.

params:
  block: {default: 16, min: 1}

layout:
  - context
  - repeat: any
    of: [draft: {length: block, attrs: [anchor], positions: token.anchor + token.offset}]

rules:
  - draft[i] sees draft[i]
  - draft sees context where key.pos < query.anchor

checks:
  targets_hidden: draft never sees context where key.pos >= query.anchor
  drafts_apart: draft[i] never reaches draft[!=i]
  only_keys: context never reaches all
