"""What the smoke catalog raises and warns of."""

from pytest_windtunnel.errors import (
    SlowDagParseWarning,
    SmokeCheckFailure,
    SmokeColocationWarning,
    SmokeWarning,
)

__all__ = ["SlowDagParseWarning", "SmokeCheckFailure", "SmokeColocationWarning", "SmokeWarning"]
