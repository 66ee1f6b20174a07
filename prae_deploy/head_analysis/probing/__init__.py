"""Executes a model's decode subgraph on synthetic logits, and measures its outputs."""
