"""Inference after a fit: intervals, tests, residuals, predictions and the bootstrap."""
