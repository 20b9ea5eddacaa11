"""Workloads, schedules, and the tuning records that map one to the other."""
