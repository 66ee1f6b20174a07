"""Formatting of measured values with their performance goals."""

MISSED = "**missed**"


def format_minimum_goal(ratio: float, goal: float) -> str:
    """Format `ratio` and `goal`, marked as missed if `ratio` is lower."""
    return f"{ratio:.2f} (≥ {goal:g}{'' if ratio >= goal else f', {MISSED}'})"


def format_maximum_goal(ratio: float, goal: float) -> str:
    """Format `ratio` and `goal`, marked as missed if `ratio` is higher."""
    return f"{ratio:.2f} (≤ {goal:g}{'' if ratio <= goal else f', {MISSED}'})"
