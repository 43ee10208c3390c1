# Stop at the first non-finite op output, harmful or not.
defaults:
  - default
  - _self_

depth: op
strict: true
