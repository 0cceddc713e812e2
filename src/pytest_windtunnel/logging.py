"""The type of `cap_structlog`."""

from pytest_windtunnel.running.logs import StructlogCapture

__all__ = ["StructlogCapture"]
