"""Ensembles: their members, the joint graph, and the fit."""
