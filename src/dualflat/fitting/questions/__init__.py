"""The questions that follow a fit: intervals, tests, residuals, predictions and resampling."""
