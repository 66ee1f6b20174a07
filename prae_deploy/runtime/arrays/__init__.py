"""Post-processing on NumPy, CuPy and torch arrays."""
