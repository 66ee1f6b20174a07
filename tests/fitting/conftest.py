from tests.evaluation.shapes import shapes  # noqa: F401
