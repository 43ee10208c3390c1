"""Scans that reduce tensors to rows of numbers: for CPU, for CUDA, and in plain torch.

Each backend (`cpu`, `cuda`, `reference`) has one `scan` function with the same signature, and
fills the rows that `rows` describes. They take plain strided tensors on one device, whose storage
holds every element: the caller checks that, for the compiled kernels read raw addresses.
"""
