"""What the two packages here share. They must never stand in front of the real ones."""

from importlib.machinery import PathFinder
from importlib.metadata import distributions
from pathlib import Path


def shadowing(name: str, folders: list[str]) -> str | None:
    """Says so, if `folders` hold the real package `name`, or the record of its installation."""
    found = [each.locate_file("") for each in distributions(name=name, path=folders)]
    for folder in folders:
        origin = getattr(PathFinder.find_spec(name, [folder]), "origin", None)
        if origin and "mindspeed_adapter_compat" not in Path(origin).read_text(errors="replace"):
            found.append(Path(origin).parent)
    if not found:
        return None
    return (
        f"mindspeed-adapter-compat would shadow the {name} in {found[0]}. Run `pip uninstall "
        f"{name}` and take it off PYTHONPATH, or install the two in separate environments."
    )
