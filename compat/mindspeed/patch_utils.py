"""Frameworks look here for MindSpeed's patches, to undo them. There are none."""

from types import MappingProxyType


class MindSpeedPatchesManager:
    patches_info: MappingProxyType = MappingProxyType({})
