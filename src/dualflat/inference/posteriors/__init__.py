"""Variational inference (`fit_posterior`), and checked draws from the posterior (`resample`)."""
