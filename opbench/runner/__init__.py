"""Running cases: one at a time, on threads, on processes or on a cluster."""
