"""Metrics, tolerances and standards, on arrays alone."""
