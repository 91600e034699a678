"""The solvers: one driver loop, the methods that it runs, and the test of their last point."""
