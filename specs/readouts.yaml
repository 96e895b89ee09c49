doc: Octo's timesteps. Readout tokens watch the task and the observations, and affect neither.

layout:
  - task
  - repeat: any
    of: [observation, readout]

groups:
  step: observation, readout

rules:
  - all sees task
  - step[i] sees observation[<=i]
  - readout[i] sees readout[<=i]

checks:
  passive_readouts: task, observation never reaches readout
  no_later_step: step[i] never reaches step[>i]
  fixed_task: task never reaches step
