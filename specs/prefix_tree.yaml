doc: >-
  Rollouts packed as a prefix tree in depth-first order, equal to one run for each. `end` is the
  position of the last token below a token, and `depth` counts the tokens above it.

layout:
  - node: {attrs: [end, depth], tree: {enter: pos, exit: end, depth: depth}, positions: token.depth}

rules:
  - node sees node causally where key.end >= query.end

checks:
  only_ancestors: node never reaches node where key.depth >= query.depth
  no_other_branch: node never reaches node where key.end < query.end
  every_ancestor: node reaches every node within 1 layer
    where key.pos < query.pos and key.end >= query.end
  no_future: node never reaches later node
