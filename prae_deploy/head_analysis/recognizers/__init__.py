"""One recognizer per kind of model output, and the searches that they share."""
