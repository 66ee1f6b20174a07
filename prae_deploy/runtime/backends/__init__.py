"""The inference runtimes behind `Detector`."""
