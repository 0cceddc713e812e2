"""Room on the stack for a walk, which goes hundreds of frames down and up again for each statement."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def with_room(function: Callable[[], T]) -> T:
    """Calls the function, with half a megabyte set aside for its frames.

    From 3.11 on, Python keeps frames in blocks of 16 kB, and asks the system for a block and gives it back each time
    that the stack crosses an edge. For a frame that is too large it takes the next power of two, and uses the rest.
    """
    return function()


with_room.__code__ = with_room.__code__.replace(co_stacksize=2**16)
