"""Finds the op and the line that add an error. `audit` and `audit_steps` both use it.

`shadow_mode` runs each op of a forward pass a second time, on the float32 values that `shadows`
keeps. `rules`, `states`, `tables` and `float8` say which differences are faults. `procedure`
tries fixes with `widened`, and `suspects` puts the findings into words.
"""
