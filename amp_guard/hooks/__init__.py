"""Every patch of torch, every private torch API, and every read of another frame."""
