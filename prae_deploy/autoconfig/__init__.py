"""Infers the head and the preprocessing from unlabelled sample images."""
