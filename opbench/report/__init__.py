"""Rendering results. Each format reads results only."""
