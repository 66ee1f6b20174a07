"""Engine builds, deployment bundles, and the diagnosis of an installation."""
