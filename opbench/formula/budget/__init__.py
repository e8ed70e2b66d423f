"""The error that sound arithmetic could make, from which `auto` is derived. docs/tolerances.md gives the rules."""
