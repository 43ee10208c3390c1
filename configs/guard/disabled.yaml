# Install nothing.
defaults:
  - default
  - _self_

enabled: false
