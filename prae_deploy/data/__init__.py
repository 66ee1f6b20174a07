"""Images, labels and class names, as users bring them."""
