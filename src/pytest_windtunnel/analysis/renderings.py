"""Each template of a file, rendered once for its Dag's sample run."""

from __future__ import annotations

from pytest_windtunnel.analysis.sample_render import Rendering, SampleContext, SampleEnvironment
from pytest_windtunnel.analysis.sample_run import sample_runs
from pytest_windtunnel.analysis.stand_ins import StandIn
from pytest_windtunnel.analysis.task_templates import TaskTemplates, Template
from pytest_windtunnel.analysis.values import Place, Places
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.parsing.parsed_file import ParsedFile

# The keys of the context whose values differ between the tasks of one run.
_OF_THE_TASK = frozenset({"params", "task", "task_instance", "ti"})


class Renderings:
    """Renders a template when it is first asked for. Use it through `file.shared`.

    Where a method takes a Dag and a task, None for the task means the Dag's own notifiers.
    """

    def __init__(self, file: ParsedFile) -> None:
        self._file = file
        # By the template, and by the id of the task if the result may differ between tasks.
        self._done: dict[tuple[Template, str | None], Rendering] = {}
        self._environments: dict[str, SampleEnvironment] = {}

    def of(self, dag: Dag, task: Operator | None, template: Template) -> Rendering:
        if template.not_rendered:
            return Rendering(not_rendered=template.not_rendered)
        task_id = None
        if task and _may_differ_between_tasks(template):
            task_id = task.task_id
        if (template, task_id) not in self._done:
            context = self.context(dag, task, template)
            self._done[template, task_id] = self._environment(dag).render(template.text, context)
        return self._done[template, task_id]

    def context(self, dag: Dag, task: Operator | None, template: Template) -> SampleContext:
        run = self._file.shared(sample_runs)[dag.dag_id]
        values = run.values(task)
        _, start_of_run = run.interval
        keys = template.readable.keys
        if keys is None:
            return SampleContext(values, start_of_run, is_open=True)
        offered: dict[str, object] = {}
        for key in keys:
            if key in values:
                offered[key] = values[key]
            else:
                offered[key] = StandIn(key)
        return SampleContext(offered, start_of_run)

    def places_at(self, task: Operator, template: Template, offset: int) -> Places:
        """The line of a template file that gave the character at this offset of the rendered text."""
        context = self.context(task.dag, task, template)
        place = self._environment(task.dag).place_of(template.text, context, offset)
        if place is None:
            return template.at(1)
        return places_of(template, place)

    def _environment(self, dag: Dag) -> SampleEnvironment:
        if dag.dag_id not in self._environments:
            own = self._file.shared(TaskTemplates).environment(dag)
            self._environments[dag.dag_id] = SampleEnvironment(own)
        return self._environments[dag.dag_id]


def places_of(template: Template, place: Place) -> Places:
    """The place of a line that rendering has named. One without a path is a line of the template itself."""
    if place.path:
        return (place,)
    return template.at(place.line)


def _may_differ_between_tasks(template: Template) -> bool:
    if template.outline.includes:
        return True
    return any(read.name in _OF_THE_TASK for read in template.outline.reads)
