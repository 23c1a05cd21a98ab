"""Limits that both the options and the kernels know. A compiled kernel is cached under a hash of this file too."""

MAX_LAYERS, MAX_WIDTH = 4, 16
"""Of a fine-mapping network, whose units a CUDA thread keeps in arrays of these sizes."""
