"""Affine grid generation and grid sampling."""
