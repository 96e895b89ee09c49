doc: >-
  Medusa's tree of drafts, with parents before their children. `enter` and `exit` are a node's
  depth-first times, and roots have `depth` 0.

layout:
  - prefix
  - node:
      attrs: [enter, exit, depth]
      tree: {enter: enter, exit: exit, depth: depth}
      positions: span.start + token.depth

rules:
  - all sees prefix causally
  - node sees node causally where key.enter <= query.enter and key.exit >= query.exit

checks:
  no_later_branch: node never reaches node where key.enter > query.enter
  no_earlier_branch: node never reaches node where key.exit < query.exit
  only_ancestors: node never reaches node where key.depth >= query.depth
  every_ancestor: node reaches every node within 1 layer
    where key.enter < query.enter and key.exit >= query.exit
  whole_prefix: node reaches prefix within 1 layer
  no_future: all never reaches later all
