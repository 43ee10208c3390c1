"""Checks a step's gradients with no trusted run to compare with.

`capture` keeps what the real backward passes made. `procedure` runs the step again under the
watchers of `custom_nodes`, `op_watcher`, `saved_tensors` and `checkpoints`, and compares.
`ownership` and `replicas` need no replay.
"""
