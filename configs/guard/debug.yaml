# Trace every op as it runs: for faults that a replay cannot reproduce.
defaults:
  - default
  - _self_

depth: op
log_every: 1
