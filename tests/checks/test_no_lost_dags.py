import pytest
from checks.spellings import HEAD, Spelling, Verdicts, each, fine

ITEM = "test_no_lost_dags"
BODY = "def pipeline():\n    EmptyOperator(task_id='t')\n"
LOG = "import logging; log = logging.getLogger(__name__)"


def uncalled(says, body, **options):
    return Spelling(says, body, dag=None, **options)


def building(handler, before=LOG):
    """A loop whose second Dag fails."""
    return {
        "body": "for name, config in {'good': {'retries': 1}, 'bad': {}}.items():\n    try:\n"
        f"        build(__name__[-20:] + name, config['retries'])\n    {handler}",
        "before": f"{before}\nfrom factories.feeds import build",
        "dag": None,
    }


FILES = {
    "dags/factories/__init__.py": "from .feeds import *\n",
    "dags/factories/feeds.py": f"""{HEAD}
def build(name, retries=0):
    with DAG(name, schedule=None) as made:
        EmptyOperator(task_id='t', retries=retries)
    return made

def label(name):
    return name.title()

def company_dag(**options):
    return dag(schedule=None, **options)

class Feed:
    def __init__(self, name):
        self.name = name
    def create(self):
        return self._make()
    def _make(self):
        return build(self.name)

class CompanyDAG(DAG): ...
""",
    "dags/blueprints.py": f"{HEAD}\n@dag(schedule=None)\ndef lent(): ...\n"
    "@dag(schedule=None)\ndef found_by_name(): ...\n",
}
SKIPPED = {
    "in_a_list": "from factories import build\nmade = [\n    build(n) for n in 'xy'\n]\n",
    "in_a_loop": "import factories\nfor n in ('a', 'b'):\n    globals()[n] = factories.build(n)\n",
    "by_a_method": "from factories.feeds import Feed\nfeed = Feed('c')\nmade = feed.create()\n",
    "by_a_subclass": "from factories import CompanyDAG as Flow\nwith Flow('d'):\n    pass\n",
    "by_a_decorator": "from factories.feeds import company_dag\n@company_dag()\ndef flow(): ...\nflow()\n",
    "by_a_library": "import dagfactory\ndagfactory.load_yaml_dags(globals_dict=globals())\n",
}
RIGHTLY_SKIPPED = {
    "only_a_label": "from factories import label\nNAME = label('x')\n",
    "only_a_function": "from factories import build\ndef later():\n    return build('x')\nprint(later)\n",
    "imported_elsewhere": "from factories import build\nmade = build('imported_elsewhere')\n",
    "never_run": "import os\nos._exit(1)\n",
}
FAILING = {
    "named_like_its_task": uncalled(
        "'load' is never called",
        "@dag(schedule=None)\ndef load():\n    @task\n    def load(): ...\n    load()",
    ),
    "no_parentheses": uncalled("'pipeline' is never called", f"@dag(schedule=None)\n{BODY}dag = pipeline"),
    "only_under_main": uncalled(
        "'pipeline' is never called", f"@dag\n{BODY}if __name__ == '__main__':\n    pipeline().test()"
    ),
    "under_another_name": uncalled("is never called", f"flow = dag\n@flow(schedule=None)\n{BODY}"),
    "under_the_teams_decorator": uncalled(
        "is never called", f"@company_dag()\n{BODY}", before="from factories import company_dag"
    ),
    "inside_a_factory": uncalled(
        "'inner' is never called",
        "def make(name):\n    @dag(dag_id=name, schedule=None)\n    def inner(): ...\nmake('lost')",
    ),
    "returned_by_a_factory": uncalled(
        "is never called",
        "def make(name):\n    @dag(dag_id=name, schedule=None)\n    def inner(): ...\n    return inner\n"
        "lost = make('lost')",
    ),
    "logged_in_a_loop": Spelling(
        "a Dag is missing: could not build bad",
        **building("except KeyError:\n        log.exception('could not build %s', name)"),
    ),
    "printed_in_a_loop": Spelling(
        "KeyError: 'retries'", **building("except Exception as error:\n        print(error)")
    ),
    "logged_before_the_dag_is_built": uncalled(
        "a Dag is missing",
        "for text in ('1', 'x'):\n    try:\n        retries = int(text)\n    except ValueError as error:\n"
        "        log.error(f'bad config: {error}')\n        continue\n    build('config_' + text, retries)",
        before=f"{LOG}\nfrom factories import build",
    ),
    "task_logged_away": Spelling(
        "a task is missing",
        "try:\n    BashOperator(task_id='t')\nexcept Exception:\n    traceback.print_exc()",
        before="import traceback",
    ),
}
WARNING = {
    "error_that_costs_no_dag": Spelling(
        "the import went on: no config",
        "EmptyOperator(task_id='t')",
        before=f"{LOG}\ntry: open('/no/config')\nexcept OSError: log.error('no config')",
    ),
    "dag_skipped_on_purpose": Spelling(
        "a Dag is missing", **building("except KeyError:\n        log.warning('skipping')")
    ),
    "error_for_lack_of_a_variable": uncalled(
        "a Dag is missing",
        "try: build(Variable.get('name'))\nexcept Exception: log.exception('failed')",
        before=f"{LOG}\nfrom factories import build",
    ),
}
SILENT = {
    "called_in_production_only": fine(
        f"@dag(schedule=None)\n{BODY}if sys.platform == 'production':\n    pipeline()", dag=None
    ),
    "kept_in_a_registry": fine(f"@dag(schedule=None)\n{BODY}for make in [pipeline][:0]: make()", dag=None),
    "borrows_in_production_only": fine("from blueprints import lent\nif not sys.platform: lent()", dag=None),
    "borrows_by_name": fine("import blueprints\ngetattr(blueprints, 'found_by' + '_name')()", dag=None),
    "optional_import": fine(
        "EmptyOperator(task_id='t')",
        before=f"{LOG}\ntry: import absent\nexcept ImportError: log.warning('no absent')",
    ),
    "imports_a_skipped_file": fine("from imported_elsewhere import made", dag=None),
}


@pytest.fixture(scope="module")
def verdicts(new_project):
    skipped = {f"dags/{name}.py": text for name, text in (SKIPPED | RIGHTLY_SKIPPED).items()}
    return Verdicts(new_project(), ITEM, FAILING, WARNING, SILENT, files=FILES | skipped)


@each(FAILING)
def test_a_dag_that_is_lost_in_the_parse_fails(verdicts, name):
    verdicts.assert_fails(name)


@each(WARNING)
def test_a_logged_error_that_may_be_harmless_warns(verdicts, name):
    verdicts.assert_warns(name)


@pytest.mark.parametrize("name", SKIPPED)
def test_a_file_that_builds_a_dag_and_is_skipped_by_safe_mode_fails(verdicts, name):
    assert "builds a Dag, but Airflow never imports it" in verdicts.failed(name), verdicts.failures


@pytest.mark.parametrize("name", [*SILENT, *RIGHTLY_SKIPPED, "blueprints", "factories/feeds"])
def test_a_look_alike_passes(verdicts, name):
    verdicts.assert_silent(name)
