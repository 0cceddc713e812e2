"""Walk a task's function with the context that Airflow will give it. Each base class watches for one thing."""

from pytest_windtunnel.corpus.observers.tasks.walker.braces import BraceWalker
from pytest_windtunnel.corpus.observers.tasks.walker.keys import KeyWalker
from pytest_windtunnel.corpus.observers.tasks.walker.misuse import MisuseWalker
from pytest_windtunnel.corpus.observers.tasks.walker.xcoms import XComWalker


class TaskWalker(BraceWalker, KeyWalker, XComWalker, MisuseWalker):
    pass
