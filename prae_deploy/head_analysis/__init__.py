"""Recognizes and describes the head of a detector."""
