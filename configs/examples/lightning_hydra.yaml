# The config of examples/lightning_hydra.py. It has no guard until `+guard=default` adds one.
corrupt_batch: 12
trainer:
  accelerator: cpu
  precision: bf16-mixed
  max_epochs: 1
  enable_checkpointing: false
  enable_progress_bar: false
  enable_model_summary: false
  log_every_n_steps: 10
