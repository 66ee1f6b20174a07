"""Fitting calibration tables, context networks and ensembles on labelled images."""
