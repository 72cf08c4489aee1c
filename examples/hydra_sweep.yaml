samples: 4

run:
  _target_: ray.tune.RunConfig
  verbose: 0
  callbacks:
    - _target_: tune_policies.KeepBest
      metric: accuracy
      mode: max
      k: 2
      scope: experiment
      mirror: []
  stop:
    _target_: tune_policies.GlobalPlateau
    metric: accuracy
    mode: max
    patience: 30

# Tune keeps the outputs, so Hydra needs no folder or log of its own.
defaults:
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
hydra:
  output_subdir: null
  run:
    dir: .
