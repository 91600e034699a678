"""The optimizer: one driver loop, built from a direction, a path and a control."""
