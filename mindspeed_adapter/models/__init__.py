"""One file a family. Others ask `family.py` for one, and import none."""
