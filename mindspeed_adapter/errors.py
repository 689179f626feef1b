"""The errors that the adapter raises on purpose."""


class AdapterError(Exception):
    """A fault that the user can mend. The message names the cause and the remedy."""


class PatchError(AdapterError):
    """A patch does not fit the code that is installed."""
