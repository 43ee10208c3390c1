# Warn of trouble that is still finite. See docs/watchpoints.md.
# Some watches start at step 10, as zero initialisation and warm-up look like faults before that.
defaults:
  - default
  - _self_

watch:
  # Vanishing gradients. Biases are left out: that of an attention key has no gradient by design.
  - {condition: too_small, target: grads, match: "*weight*", abs_mean_lt: 1.0e-9, start: 10}
  # Exploding gradients.
  - {condition: threshold, target: grads, max_gt: 1000, min_lt: -1000}
  - {condition: spike, target: grads}
  # A language model that forgets everything goes from about 2.5 to 11, which is under 5 times.
  - {condition: spike, target: loss, factor: 1.5}
  # Dead activations.
  - {condition: all_zero, target: outputs, zero_percentage_ge: 99.9, start: 10, every: 10}
  # Saturated activations: a tanh or sigmoid pinned at 1, then a tanh pinned at -1.
  - condition: range
    target: outputs
    range_start_inclusive: 0.999
    range_end_inclusive: 1
    range_percentage_gt: 40
    every: 10
  - condition: range
    target: outputs
    range_start_inclusive: -1
    range_end_inclusive: -0.999
    range_percentage_gt: 40
    every: 10
  # Frozen weights: an update that moved no element at all.
  - {condition: not_changed, target: params, match: "*weight*", rtol: 0, atol: 0, start: 10, every: 10}
