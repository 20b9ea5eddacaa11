"""Components that the kernel families share."""
