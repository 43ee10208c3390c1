"""`keep_float32`."""
