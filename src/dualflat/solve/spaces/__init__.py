"""The spaces in which `minimize` moves: dual coordinates, or a geometry's own coordinates."""
