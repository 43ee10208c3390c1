"""Records a step, and runs it again without changing the run."""
