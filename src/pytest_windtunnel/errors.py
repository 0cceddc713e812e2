"""Errors and warnings that users can catch or filter."""


class WindtunnelError(Exception):
    """The plugin cannot go on, and the message says what to change."""


class MissingNameError(WindtunnelError):
    """The installed Airflow lacks something that the plugin uses. That says nothing about your Dags."""


class DagRunDriveError(RuntimeError):
    """A run cannot be taken any further."""


class TaskResolutionError(DagRunDriveError):
    """The operator behind a task instance is not known."""


class TriggerExecutionError(DagRunDriveError):
    """A trigger gave no event in time."""


class TaskExitError(RuntimeError):
    """A task tried to end its process, as with `os._exit`. On a worker that fails the attempt too."""


class CallbackErrorWarning(RuntimeWarning):
    """A callback of a task or a Dag raised an exception, which Airflow only logs."""


class SmokeCheckFailure(AssertionError):
    """A check has findings, and the message lists them."""


class SmokeWarning(RuntimeWarning):
    """A check found something that is likely, but not certain, to misbehave."""


class SlowDagParseWarning(SmokeWarning):
    """A Dag file used most of its parse timeout."""


class SmokeColocationWarning(RuntimeWarning):
    """The xdist distribution mode makes workers repeat work that `loadgroup` would share."""
