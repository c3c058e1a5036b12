"""The two-stage backends: each quantizes A, then multiplies FP4 by FP4."""
