"""Number formats, rounding, blocks, and generating and reading tensors."""
