# Repair what can be repaired, and else stop on good weights. See docs/recovery.md.
defaults:
  - default
  - _self_

recover: 10
