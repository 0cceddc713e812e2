"""The type of `cap_structlog`."""

from pytest_windtunnel.running.capture import StructlogCapture

__all__ = ["StructlogCapture"]
