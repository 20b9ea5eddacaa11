"""Operator definitions: attributes, input checks, type inference and a float64 reference."""
