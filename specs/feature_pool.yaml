doc: >-
  Masked attention pooling, as in masked encoders of gene counts. One learned query, the summary,
  reads the features of its row, less any that are held out for the decoder to predict.

params:
  hold_out: false

layout:
  - feature: {tags: [held_out]}
  - summary: 1

self_edges: false

rules:
  - summary sees feature if not hold_out
  - summary sees feature.!held_out if hold_out

checks:
  no_leak: summary never reaches feature.held_out if hold_out
  reads_its_row: summary reaches feature.!held_out within 1 layers
  features_stay_apart: feature never sees all
