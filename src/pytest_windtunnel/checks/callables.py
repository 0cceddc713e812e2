"""The functions of tasks, and callbacks, can be called and can do their work."""

from collections.abc import Iterator

from pytest_windtunnel.checks import wording
from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.corpus.records import DagCorpus, Observation
from pytest_windtunnel.settings import Settings

_PASSED = {1: "the context", 2: "the context and the result", 5: "five arguments"}


def find(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    for each in corpus.observations("callables"):
        if verdict := _judge(each):
            problem, fix, warning = verdict
            function, argument = each.data["function"], each.data["argument"]
            role = "in" if argument in ("python_callable", "operator") else f"as {argument} of"
            yield Finding(
                each.location,
                f"{function}() {role} {wording.subject(each)} {problem}",
                fix,
                warning,
                cause=f"{each.location.via or each.location} {problem}" if each.kind != "unbound" else None,
            )


def _judge(fault: Observation) -> tuple[str, str, bool] | None:
    data, text = fault.data, next(iter(fault.quotes), "")
    why = data.get("why", "unknown")
    match fault.kind:
        case "unbound":
            unused = fault.quotes[1:]
            fix = f"It takes no {', '.join(map(repr, unused))}. " if unused else ""
            fix += "Make the function's parameters agree with op_args and op_kwargs."
            if why != "unknown":
                text, fix = f"{text}, {wording.absence(why)}", wording.replacement(data["key"], why)
            return f"cannot be called: {text}", fix, why == "undated" and data["conditional"]
        case "callback":
            fix = (
                f"Airflow passes it only {_PASSED[data['count']]}. Bind anything else with functools.partial."
            )
            return f"cannot be called: {text}", fix, False
        # A condition may ask what kind of run this is, and a None may be expected.
        case "key" if why == "undated" and (data["conditional"] or not data["raises"]):
            return None
        case "key":
            verb = "reads" if data["raises"] else "gets None for"
            fix = (
                wording.replacement(text, why)
                if why != "unknown"
                else "Pass it in op_kwargs, or read it from params."
            )
            is_sure = data["raises"] and not (why == "unknown" and data["conditional"])
            return f"{verb} {text!r}, {wording.absence(why)}", fix, not is_sure
        case "param" if not data["conditional"]:
            fix = wording.suggestion(text, data["declared"]) + "Declare it in params, or read it with .get()."
            return f"reads the param {text!r}, which is not declared", fix, False
        case "attribute":
            problem = f"reads {data['owner']}.{data['name']}, which Airflow 3 removed"
            return problem, wording.replacement(data["name"]), False
        case "outer":
            problem = (
                f"uses {data['name']!r} from outside, but only its own source goes to the other interpreter"
            )
            return problem, "Import or define it inside the function, or pass it as an argument.", False
        case "operator" if data["is_function"]:
            fix = f"Call it in the Dag's body, or call {data['name']}.function(...) to run its code here."
            return f"calls the task {data['name']}(), which builds an operator and runs nothing", fix, False
        case "operator":
            fix = "Make it a task of the Dag, use its hook, or call .execute(context) on it."
            return f"builds {data['name']}, and never executes it", fix, False
        case "orm":
            fix = "Use the methods of `ti`, such as get_dr_count and get_task_states, or the REST API."
            return (
                f"uses {data['name']}, but Airflow 3 gives it no access to the metadata database",
                fix,
                False,
            )
    return None
