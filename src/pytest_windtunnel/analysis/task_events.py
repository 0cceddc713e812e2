"""What a walk of a task's code notes, for the checks to judge: events, and the `Body` that gathers them."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from pytest_windtunnel.analysis.values import NO_DOUBT, UNKNOWN, Arguments, Doubt, Places, Value
from pytest_windtunnel.compat.context import Absence

# A site's `argument`, for a task's own function and for a method of its operator. Any other is a callback's.
PYTHON_CALLABLE = "python_callable"
OPERATOR_METHOD = "operator"


class Runtime(enum.Enum):
    """An object of the context that exists only in a run. The value is its key in the context."""

    TI = "ti"
    RUN = "dag_run"


class Site(NamedTuple):
    """Where an event happens, and how sure a run is to get there."""

    # The name of the function that Airflow calls, and the argument of the task or Dag that gave it.
    function: str
    argument: str
    places: Places = ()
    doubt: Doubt = NO_DOUBT

    @property
    def is_callback(self) -> bool:
        return self.argument not in (PYTHON_CALLABLE, OPERATOR_METHOD)

    @property
    def is_reached(self) -> bool:
        """Whether some run on the installed versions is sure to get here."""
        return not self.doubt.muted and not self.doubt.handed_on and not self.doubt.elsewhere

    def lets_through(self, error: type[BaseException]) -> bool:
        """Whether this exception, raised here, would end the task."""
        if self.doubt.muted or self.doubt.elsewhere:
            return False
        return not issubclass(error, self.doubt.swallowed)

    def expects(self, error: type[BaseException]) -> bool:
        """Whether the code is written for this exception: it has tested a version, or a handler names the class."""
        named = tuple(cls for cls in self.doubt.swallowed if cls not in (Exception, BaseException))
        return self.doubt.muted or issubclass(error, named)


@dataclass
class Event:
    """Something that the code does."""

    site: Site


@dataclass
class Call(Event):
    """A call of anything that is known."""

    callee: object
    arguments: Arguments
    # The code may have chosen the callee or its arguments to fit, as a wrapper does that looks at its function.
    is_indirect: bool = False


@dataclass
class UndefinedName(Event):
    """A read of a name that nothing defines."""

    name: str
    # The names that are defined there.
    known: list[str]
    # False if a function of the module may add it through `globals()`.
    is_sure: bool = True


@dataclass
class UnsetLocal(Event):
    """A read of a function's own variable that has no value yet."""

    name: str
    # False if it has one on some of the paths that lead here.
    is_sure: bool


@dataclass
class Refusal(Event):
    """An operation on known values that Python refuses."""

    # The operation as the source has it.
    source: str
    error: Exception
    # Whether one of the values is None.
    is_of_none: bool
    # For a missing attribute or key: its name, and those that are there.
    name: str = ""
    known: tuple[str, ...] = ()


@dataclass
class LostLogLine(Event):
    """A call of a logger whose arguments do not fit its message."""

    source: str
    error: Exception


@dataclass
class MemberRead(Event):
    """A read of an attribute that an instance, or a function, has not been seen to have."""

    owner: object
    name: str


@dataclass
class FileRead(Event):
    """A file with a known path is opened for reading."""

    path: str


@dataclass
class MistypedDefault(Event):
    """A Variable is used as what its default is, although its value will be of another type."""

    key: str
    default_type: type


@dataclass
class AbsentJsonKey(Event):
    """A read of a key that the exported value of a JSON Variable lacks."""

    variable: str
    key: str
    known: tuple[str, ...]


@dataclass
class DeadHandler(Event):
    """An `except KeyError` around the task SDK's `Variable.get`, which raises another error."""


@dataclass
class ReplacedDefault(Event):
    """A parameter has a default of its own, and Airflow passes the context's key of that name in its place."""

    name: str


@dataclass
class Import(Event):
    """One name of an import statement."""

    module: str
    # Empty for `import module`.
    name: str = ""


@dataclass
class AttributeRead(Event):
    """A read of an attribute of a `Runtime` object, the Dag, a module or a class."""

    owner: object
    name: str


@dataclass
class Unbound(Event):
    """A function cannot be called with what Airflow, or the context, gives it."""

    problem: str
    # The parameter that got no argument, and why the context has no such key.
    key: str = ""
    absence: Absence = Absence.UNKNOWN
    # The task's arguments that the function does not take.
    unused: tuple[str, ...] = ()
    # For a callback, the number of arguments that Airflow passes.
    callback_arguments: int = 0


@dataclass
class AbsentKey(Event):
    """A use of a key that the context does not have."""

    key: str
    # False if the code goes on with None.
    raises: bool


@dataclass
class AbsentKeyword(Event):
    """A helper looks in its `**kwargs` for a key that its caller did not pass."""

    key: str
    raises: bool
    # The caller's keywords that nothing has read by the end of the walk.
    unread: set[str]


@dataclass
class AbsentParam(Event):
    """A read of a param that is not declared."""

    name: str
    declared: list[str]


@dataclass
class IdleOperator(Event):
    """An operator is built, and nothing touches it afterwards."""

    name: str
    # Whether it is built by calling a function under `@task`.
    is_function: bool


@dataclass
class Braces(Event):
    """Text in the code that holds `{{`."""

    text: str


@dataclass
class Pull(Event):
    """A pull of an XCom from one task."""

    # None where no `task_ids` is given.
    source: str | None
    # None where no `dag_id` is given.
    dag_id: str | None
    # None where the key is not known.
    key: str | None
    is_of_other_runs: bool = False
    has_default: bool = False


@dataclass
class Pushes:
    """The XCom keys that some code may push."""

    keys: set[str] = field(default_factory=set)
    # Whether it may push any other key too.
    is_open: bool = False

    def add(self, other: Pushes) -> None:
        self.keys |= other.keys
        if other.is_open:
            self.is_open = True


SomeEvent = TypeVar("SomeEvent", bound=Event)


@dataclass
class Body:
    """All that is known of the code of one task, or of a Dag's own callbacks."""

    events: list[Event] = field(default_factory=list)
    # What the task may return, and where the function that returns it starts.
    returns: Value = UNKNOWN
    definition: Places = ()
    # What it may push up to the end of its work, and what the callbacks after that may.
    pushes: Pushes = field(default_factory=Pushes)
    late_pushes: Pushes = field(default_factory=Pushes)
    # The keys of the context, and the params, that it reads.
    keys_read: set[str] = field(default_factory=set)
    params_read: set[str] = field(default_factory=set)
    # Whether it may render templates for itself.
    renders: bool = False
    # The keys that its arguments add to the context, or None if they may be any.
    extra_keys: set[str] | None = field(default_factory=set)
    # The paths that it does more with than read, and so may write.
    paths_used: set[str] = field(default_factory=set)
    # Why some of its code was not followed.
    limits: set[str] = field(default_factory=set)

    def give_up(self, reason: str) -> None:
        """Notes that a limit keeps some of the code unread. That code may push any key."""
        self.limits.add(reason)
        self.pushes.is_open = True

    def all(self, kind: type[SomeEvent]) -> list[SomeEvent]:
        """The events of one kind, in the order in which they happen."""
        return [event for event in self.events if isinstance(event, kind)]
