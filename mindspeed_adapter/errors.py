"""The errors that the adapter raises on purpose."""


class AdapterError(Exception):
    """A fault that the user can mend. The message names the cause and the remedy."""


class PatchError(AdapterError):
    """A patch does not fit the code that is installed."""


def raise_problems(problems: list[str]) -> None:
    """Raise one error for all the problems, if there are any, so that one launch finds them all."""
    if len(problems) > 1:
        raise AdapterError("".join([f"{len(problems)} problems:", *(f"\n- {p}" for p in problems)]))
    if problems:
        raise AdapterError(problems[0])


def require_version(record: dict, version: int) -> None:
    """Refuse a record among a checkpoint's arguments that is in another format. It may be empty."""
    if record and record["version"] != version:
        raise AdapterError("A newer mindspeed_adapter wrote this checkpoint. Upgrade to read it.")
