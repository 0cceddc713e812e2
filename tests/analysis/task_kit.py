"""Short ways to write a Dag file with one task, for the tests of the walkers."""

from checks.spellings import Spelling

ITEM = "test_callables_can_run"


def work(says, body, before="", parameters="**context", arguments="", **options):
    """A Dag whose one task runs `body`. `before` stands at the top of the file."""
    function = f"@task\ndef work({parameters}):\n    " + body.replace("\n", "\n    ")
    return Spelling(says, f"{function}\nwork({arguments})", before=before, **options)


def silent(body, before="", **options):
    return work(None, body, before, **options)
