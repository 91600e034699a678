"""Finite mixtures of an exponential family, fitted by expectation-maximisation (EM)."""
