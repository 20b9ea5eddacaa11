"""Kernels: each operator generates candidate schedules for a node on a target."""
