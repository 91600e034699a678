"""The Fisher geometry of a model, pulled back from its distributions to its parameters."""
