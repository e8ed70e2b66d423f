"""The simulated machine. It follows published sources and has not been checked on hardware."""
