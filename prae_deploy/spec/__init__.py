"""Options, heads, calibration and metadata as immutable data, and their stored forms."""
