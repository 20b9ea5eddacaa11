"""Target descriptions, and detection of the host CPU."""
