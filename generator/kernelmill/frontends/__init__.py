"""Frontends convert a spec, an operator call or a model to problems, each with its graph."""
