"""The Levenberg-Marquardt method with geodesic acceleration, behind `fit` and `least_squares`."""
