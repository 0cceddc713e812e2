"""The default of an argument for which None means something else."""

from __future__ import annotations

import enum


class UnsetType(enum.Enum):
    UNSET = "UNSET"

    def __repr__(self) -> str:
        return "UNSET"


UNSET = UnsetType.UNSET
