"""The error for input that the user can mend."""


class InputError(ValueError):
    """Its message is one line that names the cause and the remedy."""
