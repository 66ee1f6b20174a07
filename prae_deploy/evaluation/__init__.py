"""Matching, metrics, and the comparison with other methods."""
