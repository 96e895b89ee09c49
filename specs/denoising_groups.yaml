doc: RT-DETR's groups of noised ground truth, which come before the matching queries.

layout:
  - repeat: any
    of: [group]
  - matching

rules:
  - group[i] sees group[i]
  - all sees matching

checks:
  truth_stays_out: matching never reaches group
  groups_apart: group[i] never reaches group[!=i]
