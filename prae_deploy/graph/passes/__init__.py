"""Graph transformations, one per module."""
