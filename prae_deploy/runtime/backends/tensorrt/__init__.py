"""Running TensorRT engines, and loading the plugin."""
