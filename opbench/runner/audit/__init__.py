"""Scoring a suite: which planted faults its cases and tolerances catch."""
