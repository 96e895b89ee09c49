doc: >-
  A robot's video. A frame is its state and then views from any cameras in any order, and it sees the
  task and the latest `window` frames, itself included.

params:
  window: {default: 4, min: 1}

layout:
  - task
  - repeat: any
    of:
      - state: {min: 1}
      - mix: [front, side, wrist]

groups:
  frame: state, front, side, wrist

rules:
  - all sees task
  - frame[t] sees frame[<=t] where query.index - key.index < window

checks:
  no_later_frame: frame[t] never reaches frame[>t]
  bounded_cache: frame[t] never sees frame[<=t - window]
  receptive_field: frame[t] never reaches frame[<t - 2 * (window - 1)] within 2 layers
  whole_frame: frame[t] reaches every frame[t] within 1 layer
  fixed_task: task never reaches frame
