"""Operators, the graph that a formula is traced into, and its interpreters."""
