"""Deployment bundles: directories that build and test their engine on a device without Python."""
