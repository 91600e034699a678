"""Fitting models to data by maximum likelihood or least squares, and inference from the fits."""
