"""Natural policy gradient and trust region policy optimization (TRPO)."""
