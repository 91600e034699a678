"""Workloads, and the benchmarks that run them beside their peers."""
