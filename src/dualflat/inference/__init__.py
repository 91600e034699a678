"""Statistical inference in dual coordinates: posteriors, mixtures and policy gradients."""
