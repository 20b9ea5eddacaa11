"""Progress reports of long operations."""

from collections.abc import Callable

# Takes a description, the completed count and the total count, which is 0 if unknown.
Progress = Callable[[str, int, int], None]


def ignore_progress(description: str, completed_count: int, total_count: int) -> None:
    """The `Progress` that shows nothing."""
