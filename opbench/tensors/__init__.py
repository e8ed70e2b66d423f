"""Generating, reading and writing tensors."""
