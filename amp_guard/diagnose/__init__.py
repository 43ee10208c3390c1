"""From a failure to the op that caused it, an explanation and a fix."""
