"""The audit: what will break in low precision, and the smallest fix that is seen to work.

`procedure` leads. `subject` runs the model once, under the eyes of `recorder` and `ops`. `compare`
sets such a run against the `reference` in float32, `faults` judges the result, `trials` and
`search` choose what to try next, and `summary` writes the `records`. `by_op` then names the op and
the line behind an error.

`step_audit` is the listener for `audit_steps`. It runs `by_op` and `gradients` on a `step_replay`.
"""
