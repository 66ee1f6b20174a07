"""Building, reading and transforming ONNX graphs."""
