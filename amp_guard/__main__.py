"""`python -m amp_guard`, and so `torchrun -m amp_guard run train.py`."""

from amp_guard.cli import main

if __name__ == "__main__":
    main()
