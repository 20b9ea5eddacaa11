"""The one exception that users see."""


class Error(Exception):
    """An error in the user's input. The message names the cause."""


def create_mismatch_error(argument: str, expected: object, actual: object) -> Error:
    return Error(f"{argument}: expected {expected}, got {actual}")
