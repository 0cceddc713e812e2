"""The hooks of `--airflow-plan` and `--airflow-render`. Neither is an item, so no selection leaves it out."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import pytest

from pytest_windtunnel.checks.catalog import RENDERED_FIELDS
from pytest_windtunnel.errors import WindtunnelError
from pytest_windtunnel.items import scope
from pytest_windtunnel.parsing import codec
from pytest_windtunnel.parsing.corpus import provider_of
from pytest_windtunnel.plan.notes import USAGE
from pytest_windtunnel.plan.outline import Plan
from pytest_windtunnel.plan.planner import Planner
from pytest_windtunnel.plan.rendered_files import RenderOutcome, write_rendered
from pytest_windtunnel.plan.repository import find_repository
from pytest_windtunnel.reports import plan_text, terminal
from pytest_windtunnel.sandbox.layout import bundle_root

_KEY = "windtunnel_planning"


@dataclass
class _Outcome:
    """Under xdist it travels from the first worker to the controller."""

    plan: Plan | None = None
    rendering: RenderOutcome | None = None


class PlanningPlugin:
    """Does the work before the first test, which could change files, and prints it after the last."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._provider = provider_of(config)
        self._settings = self._provider.settings
        self._planner: Planner | None = None
        self._outcome = _Outcome()
        self._repository = None
        if self._settings.plan:
            self._repository = find_repository(self._settings.plan, self._places_of_repository())
            self._provider.want([USAGE], serialize=False)
        if self._settings.render_folder:
            self._provider.want([RENDERED_FIELDS], serialize=False)
            # The files stay the same all day, and so does the cache's key.
            midnight = datetime.now(timezone.utc).replace(hour=0, minute=0, second=0, microsecond=0)
            self._provider.render_for(midnight)

    def _places_of_repository(self) -> list[Path]:
        """Where to look, in turn. Some teams clone their repository into the Dag folder."""
        places = [self._settings.root, self._config.invocation_params.dir]
        if not self._settings.dag_folder:
            return places
        folder = bundle_root(self._settings.dag_folder)
        clones = [path.parent for path in folder.glob("*/.git")]
        if len(clones) == 1:
            places += clones
        return [folder, *places]

    @property
    def _does_the_work(self) -> bool:
        if self._config.option.collectonly or scope.is_controller(self._config):
            return False
        return getattr(self._config, "workerinput", {}).get("workerid", "gw0") == "gw0"

    # Last, so that the fork server is there already, and holds no end of the base's pipe.
    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        if self._repository and self._does_the_work:
            self._planner = Planner(self._config, self._repository)
            self._planner.start()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtestloop(self) -> Generator[None]:
        if self._planner:
            self._outcome.plan = self._planner.plan()
        if self._settings.render_folder and self._does_the_work:
            self._outcome.rendering = self._render()
        if scope.is_worker(self._config) and self._does_the_work:
            self._config.workeroutput[_KEY] = codec.dumps(self._outcome)  # type: ignore[attr-defined]
        yield

    def _render(self) -> RenderOutcome:
        assert self._settings.render_folder
        try:
            self._provider.require_folder()
            return write_rendered(self._settings.render_folder, self._provider.corpus().folder.files)
        except WindtunnelError as error:
            return RenderOutcome(error=str(error))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        text = getattr(node, "workeroutput", {}).get(_KEY)
        if text:
            self._outcome = codec.loads(_Outcome, text)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._repository and not self._config.option.collectonly:
            unmade = Plan(
                self._repository.ref, self._repository.base, error="the run ended before it was made"
            )
            self._config.stash[plan_text.PLAN] = self._outcome.plan or unmade
        rendering = self._outcome.rendering
        if rendering and rendering.error and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._outcome.rendering:
            for line in plan_text.rendering_lines(self._outcome.rendering, self._settings):
                terminalreporter.line(terminal.for_terminal(line))
        plan = self._config.stash.get(plan_text.PLAN, None)
        if plan:
            plan_text.show(plan, terminalreporter, is_verbose=self._settings.verbose)
