"""Every template can be rendered, and no braces are left over."""

from collections.abc import Callable, Iterator

from pytest_windtunnel.checks import wording
from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.corpus.records import DagCorpus, Observation
from pytest_windtunnel.settings import Settings

_RAW = "If the braces are not meant for Airflow, wrap them in {% raw %}...{% endraw %}."
# What follows the field's name, the fix, and whether it only warns.
_Verdict = tuple[str, str, bool]


def find(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    for each in corpus.observations("templates"):
        field, *quotes = each.quotes
        problem, fix, warning = _JUDGES[each.kind](each, *quotes)
        yield Finding(
            each.location,
            f"{field} of {wording.subject(each)} {problem}",
            fix,
            warning,
            cause=f"{each.location} {problem}",
        )


def _syntax(fault: Observation, error: str) -> _Verdict:
    return f"is not valid Jinja: {error}", _RAW, False


def _helper(fault: Observation, name: str) -> _Verdict:
    what = fault.data["what"]
    fix = "Add it to the Dag's user_defined_filters." if what == "filter" else ""
    return f"uses the unknown {what} {name!r}", wording.suggestion(name, fault.data["known"]) + fix, False


def _file(fault: Observation, name: str) -> _Verdict:
    if fault.data["command"]:
        problem = f"ends in {name!r}, so all of it is taken for the name of a template file"
        return problem, "End the text with a space.", False
    fix = "Put it beside the Dag file or on its template_searchpath. If it is no template, add a space after it."
    is_sure = fault.data["sure"] and not fault.data["conditional"]
    return f"needs the template file {name!r}, which was not found", fix, not is_sure


def _name(fault: Observation, name: str) -> _Verdict:
    why = fault.data["why"]
    if why == "unknown":
        fix = (
            wording.suggestion(name, fault.data["known"])
            + f"Declare it in params or user_defined_macros. {_RAW}"
        )
        return f"reads {name!r}, {wording.absence(why)}", fix, False
    if why == "undated" and fault.data["runs"] == "some":
        return (
            f"reads {name!r}, but the runs that assets start have no logical date",
            wording.replacement(name, why),
            True,
        )
    is_likely = why == "undated" and fault.data["conditional"]
    return f"reads {name!r}, {wording.absence(why)}", wording.replacement(name, why), is_likely


def _param(fault: Observation, name: str) -> _Verdict:
    fix = (
        wording.suggestion(name, fault.data["declared"])
        + "Declare it in params, or give it a `| default(...)`."
    )
    # Whoever starts a run by hand can supply it in the conf.
    is_sure = fault.data["unasked"] and not fault.data["conditional"]
    return f"reads the param {name!r}, which is not declared", fix, not is_sure


def _conf(fault: Observation, name: str) -> _Verdict:
    problem = f"reads dag_run.conf[{name!r}], but the runs that Airflow starts have no conf"
    return problem, "Use dag_run.conf.get(...), or declare a param with a default.", True


def _member(fault: Observation, name: str) -> _Verdict:
    owner = fault.data["owner"]
    if owner == "var":
        return f"reads var.{name}, which does not exist", f"Write var.value.{name} or var.json.{name}.", False
    # A plugin that only production has could add it.
    near = wording.suggestion(name, fault.data["known"])
    return f"reads macros.{name}, which neither Airflow nor a plugin defines", near, not near


def _attribute(fault: Observation) -> _Verdict:
    name = fault.data["name"]
    return f"reads {fault.data['owner']}.{name}, which Airflow 3 removed", wording.replacement(name), False


def _absent(fault: Observation) -> _Verdict:
    problem = f"is in template_fields, but {fault.data['class']} has no such attribute"
    return problem, "Store the argument under the name that template_fields lists.", False


def _eaten(fault: Observation, text: str) -> _Verdict:
    fix = "An f-string or .format() halves braces. Double them again, or use a plain string."
    return f"holds {text!r}, which is not a template", fix, True


def _unrendered(fault: Observation, text: str) -> _Verdict:
    fix = "Only template_fields are rendered, and only once. Move it into one, or read the context."
    return f"holds {text!r}, which Airflow never renders", fix, True


_JUDGES: dict[str, Callable[..., _Verdict]] = {
    "syntax": _syntax,
    "helper": _helper,
    "file": _file,
    "name": _name,
    "param": _param,
    "conf": _conf,
    "member": _member,
    "attribute": _attribute,
    "absent": _absent,
    "eaten": _eaten,
    "unrendered": _unrendered,
}
