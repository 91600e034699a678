"""Metrics, dual connections and geodesics, and the distances, projections and means they give."""
