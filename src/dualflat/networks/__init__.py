"""Neural networks: the Fisher matrix in several structures, and the optimizers for training."""
