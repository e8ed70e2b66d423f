"""Stored inputs and expected outputs: one folder a case, described by its manifest."""
