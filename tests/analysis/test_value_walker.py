"""Operations on known values, members of known things, and Variables, through the check of task code."""

import json

import pytest
from analysis.task_kit import ITEM, silent, work
from checks.spellings import ON_3, Spelling, Verdicts, each

FILES = {
    "variables.json": json.dumps({"shop": json.dumps({"region": "secret-north", "db": {"port": 1}})}),
    "dags/sql/late.sql": "select 1",
    "dags/shared/__init__.py": "",
    "dags/shared/state.py": "client = None\ndef send(): client.send(later)",
    "dags/shared/late.py": """
        class Base:
            def __init__(self): self.rows = []
        class Store(Base):
            def __init__(self): super().__init__()
            def put(self, row): ...
        import functools
        from parcels import with_hook
        class Lazy:
            @with_hook
            def put(self, hook=None): hook.connect()
            @functools.cached_property
            def largest(self): return max
    """,
    "site-packages/parcels.py": """
        class Base:
            field = "conn"
            def __init__(self, conn=None): setattr(self, self.field, conn)
            def get_first(self, sql): ...
            def pages(self): yield 1
            def rows(self) -> "Generator[int, None, None]": return self.pages()
        class Hook(Base):
            field = "parcel_conn_id"
            def connect(self): self.session = 1
        class Loose:
            def __init__(self, **values):
                for name, value in values.items(): setattr(self, name, value)
        class Proxy:
            def __getattr__(self, name): ...
        class Folder:
            def __enter__(self): return "/tmp"
            def __exit__(self, *error): ...
        def with_hook(function):
            import functools
            return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs | {'hook': Hook()}))
        def equip(thing): thing.extra = 1
    """,
}
UNKNOWN = "context['ti'].try_number > 1"
DATA = "context['ti'].xcom_pull()"
PATH = "from pathlib import Path\nimport os\nHERE = Path(__file__).parent"
CLIENT = (
    "class Client:\n    size = 1\n    def __init__(self): self.host = 'h'\n    def fetch(self, path): ...\n"
)
JOB = "from typing import NamedTuple\nclass Job(NamedTuple): source: str\n"
STEPS = "import abc\nclass Step(abc.ABC):\n    @abc.abstractmethod\n    def run(self): ...\n"
FETCH = "import asyncio\nasync def fetch(): return {'a': 1}\n"


def operator(says, body, more=""):
    source = (
        "class Own(BaseOperator):\n    template_fields = ('day',)\n"
        "    def __init__(self, day, **kwargs):\n        super().__init__(**kwargs)\n"
        f"        self.day = day\n        self.hook = None\n    def execute(self, context): {body}\n{more}"
    )
    return Spelling(says, "Own(task_id='t', day='{{ ds }}')", before=source)


FAILING = {
    # Members.
    "method_of_a_new_instance": work(
        "Did you mean 'get_first'?", "Hook().get_frist('x')", "from parcels import Hook"
    ),
    "method_of_a_class_imported_late": work(
        "Hook does not have", "from parcels import Hook\nHook().get_one()"
    ),
    "argument_of_a_class_imported_late": work("'sqll'", "from parcels import Hook\nHook().get_first(sqll=1)"),
    "method_of_an_own_class_imported_late": work("'put'", "from shared.late import Store\nStore().putt(1)"),
    "attribute_of_a_live_object": work("Did you mean 'host'?", "client.Host", CLIENT + "client = Client()"),
    "attribute_of_an_own_class": work("Did you mean 'size'?", "Client.SIZE", CLIENT),
    "member_of_an_enum": work("'RED'", "Color.red", "import enum\nclass Color(enum.Enum): RED = 1"),
    "field_of_a_dataclass": work(
        "'table'", "Job('a').tabel", "from dataclasses import dataclass\n@dataclass\nclass Job: table: str"
    ),
    "function_used_as_its_module": work("the function glob", "glob.glob('x')", "from glob import glob"),
    "attribute_of_self": operator("Did you mean 'day'?", "print(self.dya)"),
    "attribute_behind_a_property": operator(
        ".get_one",
        "self.db.get_one()",
        "    @property\n    def db(self): return Hook()\nfrom parcels import Hook",
    ),
    "argument_of_a_base_class": work(
        "too many positional",
        "Own().fetch(1)",
        CLIENT + "class Own(Client):\n    def fetch(self, path): super().fetch(path, 2)",
    ),
    "known_dict_that_is_spread": work("'pth'", "Client().fetch(**OPTIONS)", CLIENT + "OPTIONS = {'pth': 1}"),
    "attribute_through_an_item": work(
        ".etag", "Row()['etag']", "class Row:\n    def __getitem__(self, name): return getattr(self, name)"
    ),
    "field_of_a_named_tuple": work("Did you mean 'source'?", "Job('a').sorce", JOB),
    "argument_of_a_named_tuple": work("cannot call Job()", "Job()", JOB),
    "argument_without_a_constructor": work("cannot call Job()", "Job(1)", "class Job: ..."),
    "abstract_class": work("does not implement run", "Step()", STEPS),
    "keyword_of_a_partial": work("'dya'", "partial(load, dya=1)", "def load(table, day): ..."),
    "too_many_for_a_builtin": work("cannot call getcwd()", "os.getcwd(1)", "import os"),
    "method_of_a_logger": work(
        "Did you mean 'info'?", "log.inf('a')", "import logging\nlog = logging.getLogger()"
    ),
    "attribute_of_each_member": work(
        ".soruce", "for job in JOBS: job.soruce", JOB + "JOBS = [Job('a'), Job('b')]"
    ),
    "param_with_a_dot": work("no attribute 'table'", "params.table", parameters="params"),
    # Operations.
    "key_of_each_member": work(
        "Did you mean 'name'?", "for t in ALL: t['nmae']", "ALL = [{'name': 1}, {'name': 2}]"
    ),
    "keys_unpacked_as_items": work(
        "expected 2 values", "for a, b in ALL: pass", "ALL = {'orders': 1, 'users': 2}"
    ),
    "index_of_keys": work("not subscriptable", "ALL.keys()[0]", "ALL = {'a': 1}"),
    "items_without_a_call": work("not iterable", "for a, b in ALL.items: pass", "ALL = {'a': 1}"),
    "method_without_a_call": work("not subscriptable", "Client().fetch[0]", CLIENT),
    "property_with_a_call": work(
        "not callable", "A().n()", "class A:\n    @property\n    def n(self): return 3"
    ),
    "result_of_sort": work("not iterable", "rows = [2, 1]\nfor row in rows.sort(): pass"),
    "result_that_is_not_awaited": work("not subscriptable", "fetch()['a']", FETCH),
    "with_of_a_plain_object": work("no context manager", "with Client(): pass", CLIENT),
    "join_of_numbers": work("expected str instance", "','.join(IDS)", "IDS = [1, 2]"),
    "environment_as_a_number": work("can only concatenate", "os.environ['N'] + 1", "import os"),
    "environment_with_a_default": work("'>' not supported", "os.getenv('N', '3') > 1", "import os"),
    "variable_as_seconds": work("no number of seconds", "time.sleep(Variable.get('n'))", "import time"),
    "pattern_that_is_broken": work("unterminated", f"re.search('(a', {DATA})", "import re"),
    "hash_of_text": work("must be encoded", "hashlib.md5(ds)", "import hashlib", parameters="ds"),
    "text_with_a_numbers_format": work("Unknown format code", "f'{n:.2f}'", parameters="n", arguments="'3'"),
    "text_for_percent_d": work("%d format", "'%d' % ds", parameters="ds"),
    "method_of_none": work("`limits.get`", "limits.get('a')", parameters="limits", arguments="None"),
    "item_of_none": work("item assignment", "def fill(**kwargs): kwargs.get('a')['b'] = 1\nfill()"),
    "loop_over_none": work("not iterable", "def rows(): print(1)\nfor row in rows(): pass"),
    "len_of_a_generator": work("has no len()", f"len(row for row in {DATA})"),
    "len_of_a_librarys_generator": work("has no len()", "len(Hook().pages())", "from parcels import Hook"),
    "len_of_a_declared_generator": work("has no len()", "len(Hook().rows())", "from parcels import Hook"),
    "index_of_a_map": work("not subscriptable", f"map(str, {DATA})[0]"),
    "day_minus_a_duration": work("`ds - timedelta(1)`", "ds - timedelta(1)", parameters="ds"),
    "day_as_a_date": work("'strftime'", "context['ds'].strftime('%Y')"),
    "day_with_a_dates_format": work("ValueError", "f'{ds:%Y}'", parameters="ds"),
    "day_parsed_in_another_form": work("ValueError", "datetime.strptime(ds, '%Y%m%d')", parameters="ds"),
    "rendered_day_as_a_date": work("'year'", "day.year", parameters="day", arguments="'{{ ds }}'"),
    "rendered_field_as_a_date": operator("`self.day - timedelta(1)`", "self.day - timedelta(1)"),
    "date_argument_as_text": work(
        "'split'", "day.split('-')", parameters="day", arguments="datetime(2025, 1, 1)"
    ),
    "naive_and_aware": work("offset-naive", "context['logical_date'] < datetime(2025, 1, 1)"),
    "date_as_json": work(
        "not JSON serializable", f"json.dumps([{DATA}, context['logical_date']])", "import json"
    ),
    "text_plus_a_count": work("can only concatenate", f"'rows: ' + len({DATA})"),
    "field_without_an_argument": work("KeyError: 'b'", f"'{{a}} {{b}}'.format(a={DATA})"),
    "too_few_for_percent": work("not enough arguments", f"'%s %s' % ({DATA},)"),
    "key_of_a_constant": work("Did you mean 'orders'?", "TABLES['odrers']", "TABLES = {'orders': 1}"),
    "index_past_the_end": work("IndexError", "table.split('.')[1]", parameters="table", arguments="'orders'"),
    "too_few_to_unpack": work(
        "expected 2 values", "a, b = table.split('.')", parameters="table", arguments="'orders'"
    ),
    "unpacking_of_none": work("cannot unpack", "def pair(): print(1)\na, b = pair()"),
    "method_of_a_list": work("'list' object has no attribute 'add'", "rows = []\nrows.add(1)"),
    "variable_as_a_dict": work("string indices", "Variable.get('any')['a']"),
}
WARNING = {
    "method_of_none_for_some_data": work(
        "`limits.get`", f"if {UNKNOWN}: limits.get('a')", parameters="limits, **context", arguments="None"
    ),
    "log_line_like_a_print": work("the line is lost", f"logging.info('rows:', {DATA})", "import logging"),
    "file_by_open": work(
        "sql/lat.sql, which is not there", "open(os.path.join(HERE, 'sql', 'lat.sql'))", PATH
    ),
    "file_by_a_parent": work("late.sql, which is not there", "(HERE.parents[0] / 'late.sql').open()", PATH),
    "file_by_its_path": work("late.sql, which is not there", "(HERE / 'late.sql').read_text()", PATH),
    "key_of_an_export": work(
        "Did you mean 'region'?", "Variable.get('shop', deserialize_json=True)['regoin']"
    ),
    "inner_key_of_an_export": work("'prot'", "json.loads(Variable.get('shop'))['db']['prot']", "import json"),
    "key_of_an_export_read_at_import": work(
        "its exported value lacks", "SHOP['zone']", "SHOP = Variable.get('shop', deserialize_json=True)"
    ),
    "default_that_is_a_list": work("of type list", "for n in Variable.get('ids', []): print(n)"),
    "default_that_is_a_number": work("of type int", "timedelta(days=Variable.get('days', 3))"),
    "default_that_is_a_flag": work("of type bool", "if Variable.get('dry', False): print(1)"),
    "default_that_is_json_text": work("decoded from JSON", "Variable.get('a', '{}', deserialize_json=True)"),
    "default_of_a_global": work("of type dict", "QUERY.get('a')", "QUERY = Variable.get('query', {})"),
    "handler_for_a_missing_variable": work(
        "catches KeyError", "try: Variable.get('a')\nexcept KeyError: pass", applies=ON_3
    ),
}
SILENT = {
    "setting_that_a_subclass_passes_on": silent(
        "return JOB.url.split('@')[1]",
        before="import os\nclass Job:\n    def __init__(self, url):\n        self.url = url\n"
        "class Ftp(Job):\n    def __init__(self):\n        super().__init__(os.getenv('FTP_URL', ''))\n"
        "OTHER = Job('me@host')\nJOB = Ftp()",
    ),
    "setting_in_a_field_of_a_dataclass": silent(
        "return JOB.source.address.split('@')[1]",
        before="import dataclasses, os\n@dataclasses.dataclass\nclass Source:\n    address: str = ''\n"
        "class Holder:\n    def __init__(self):\n        self.source = Source(address=os.getenv('FTP_URL', ''))\n"
        "JOB = Holder()",
    ),
    "attributes_that_a_class_sets": silent(
        "hook = Hook()\nhook.session, hook.parcel_conn_id", "from parcels import Hook"
    ),
    "attributes_of_a_class_imported_late": silent(
        "from parcels import Hook\nHook().session, Hook().parcel_conn_id"
    ),
    "attribute_from_a_base_in_source": silent("from shared.late import Store\nStore().rows"),
    "attribute_from_setattr": silent("Loose(a=1).a", "from parcels import Loose"),
    "attribute_from_getattr": silent("Proxy().a", "from parcels import Proxy"),
    "attribute_from_a_library": silent(
        "c = Client()\nequip(c)\nc.extra", CLIENT + "from parcels import equip"
    ),
    "attribute_from_other_code": silent(
        "client.extra", CLIENT + "client = Client()\ndef f(): client.extra = 1"
    ),
    "attribute_that_is_asked_for": silent("c = Client()\nif hasattr(c, 'extra'): c.extra", CLIENT),
    "attribute_of_one_of_two": silent(f"c = Client() if {UNKNOWN} else None\nif {UNKNOWN}: c.host", CLIENT),
    "attribute_behind_isinstance": silent("c = Client()\nif isinstance(c, str): c.strip()", CLIENT),
    "what_a_manager_gives": silent("with Folder() as name: name.strip()", "from parcels import Folder"),
    "what_a_generator_manages": silent(
        "with opened() as c: c.host",
        CLIENT + "from contextlib import contextmanager\n@contextmanager\ndef opened(): yield Client()",
    ),
    "none_that_another_method_replaces": operator(
        None, "self.hook.run()", "    def pre_execute(self, context): self.hook = context['ti']"
    ),
    "key_that_is_taken_out_first": silent(
        "OPTIONS.pop('kind')\nClient().fetch(**OPTIONS)\nd = {'path': 1, 'b': 2}\ndel d['b']\nClient().fetch(**d)",
        CLIENT + "OPTIONS = {'path': 1, 'kind': 2}",
    ),
    "none_behind_an_unknown_test": silent("if callable(done): done()", parameters="done", arguments="None"),
    "none_for_the_other_of_two_options": silent(
        f"read({DATA})", "def read(types=None, columns=None): return types or [c for c in columns]"
    ),
    "keyword_for_another_version": silent(
        "more = {}\nif sys.version_info > (4, 0): more['size'] = 1\nClient().fetch('a', **more)", CLIENT
    ),
    "none_that_another_module_replaces": silent(
        "state.client = context['ti']\nstate.later = 1\nstate.send()", "from shared import state"
    ),
    "item_of_a_dict_that_is_mapped_over": Spelling(
        None, "task(lambda pair: pair[0], task_id='t').expand(pair={'a': 1})"
    ),
    "none_that_a_decorator_replaces": silent(
        "load(hook=None)", "from parcels import with_hook\n@with_hook\ndef load(hook): hook.connect()"
    ),
    "none_that_an_operators_decorator_replaces": Spelling(
        None,
        "Own(task_id='t')",
        before="from parcels import with_hook\nclass Own(BaseOperator):\n"
        "    @with_hook\n    def execute(self, context, hook=None): hook.connect()",
    ),
    "index_behind_its_length": silent("parts = 'a'.split('.')\nif len(parts) > 1: parts[1]"),
    "none_before_a_skip": silent(
        "if a is None: skip()\na.strip()", "def skip(): raise ValueError", parameters="a", arguments="None"
    ),
    "none_that_a_later_turn_replaces": silent(
        f"last = {{'row': None}}\nfor row in {DATA}:\n    if row: last['row'].id\n    last['row'] = row"
    ),
    "key_that_a_library_adds": silent("d = {'a': 1}\nequip(d)\nd['b']", "from parcels import equip"),
    "list_extended_by_a_tuple": silent("rows = [1]\nrows += (2,)\nby_day = {'a': [1]}\nby_day['a'] += (2,)"),
    "decorated_methods_imported_late": silent(
        "from shared.late import Lazy\nLazy().put(), Lazy().largest(1, 2)"
    ),
    "classes_called_rightly": silent(
        "Job('a')._asdict(), Copy().run(), Problem('a')",
        JOB + STEPS + "class Copy(Step):\n    def run(self): ...\nclass Problem(Exception): ...",
    ),
    "attribute_from_its_dict": silent(f"c = Client()\nc.__dict__.update({DATA})\nc.extra", CLIENT),
    "attribute_behind_an_abstract_class": silent(
        "c = Client()\nif isinstance(c, Step): c.run()", CLIENT + STEPS
    ),
    "attribute_behind_a_case": silent(
        "match t:\n    case dict(): t.items()", parameters="t", arguments="'a'"
    ),
    "key_that_is_required_first": silent(
        "need(t)\nALL[t]",
        "ALL = {'a': 1}\ndef need(t):\n    if t not in ALL: raise ValueError",
        parameters="t",
        arguments="'b'",
    ),
    "key_that_an_earlier_loop_adds": silent(
        "for t in ALL: t['z'] = 1\nfor u in ALL: u['z']", "ALL = [{'a': 1}, {'a': 2}]"
    ),
    "none_in_a_loop_over_nothing": silent(
        "for row in rows: to.put(row)", parameters="rows, to", arguments="[], None"
    ),
    "result_that_is_awaited": silent("async def main(): (await fetch())['a']\nasyncio.run(main())", FETCH),
    "pattern_with_a_comment": silent(f"re.sub('a # (', '', {DATA}, flags=re.X)", "import re"),
    "formats_that_fit": silent(
        f"n = len({DATA})\nf'{{n:,}} {{n / 3:.2%}} {{n:999999999999}}', '%05d %s' % (n, None)"
    ),
    "text_plus_a_column": silent(f"('a' + {DATA}).str.lower()"),
    "dates_used_rightly": silent(
        "day = datetime.strptime(ds, '%Y-%m-%d') - timedelta(1)\nint(ds[:4]), f'{day:%Y}', day < datetime.now()\n"
        "logical_date.subtract(days=1).strftime('%Y')",
        parameters="ds, logical_date",
    ),
    "native_rendering": silent(
        "n + 1",
        parameters="n",
        arguments="'{{ 1 }}'",
        dag="schedule=None, render_template_as_native_obj=True",
    ),
    "value_that_is_tried": silent("try: int('a')\nexcept Exception: pass"),
    "product_too_great_to_try": silent("'x' * 10_000_000_000"),
    "log_line_with_places": silent(f"logging.getLogger().info('%s of %d', {DATA}, 2)", "import logging"),
    "file_that_is_there": silent("(HERE / 'sql/late.sql').read_text()", PATH),
    "file_that_is_written_first": silent(f"{DATA}.to_csv(HERE / 'a.csv')\nopen(HERE / 'a.csv')", PATH),
    "file_that_is_moved": silent(
        "file = HERE / 'sql/late.sql'\nfile.replace(HERE / 'moved'), file.rename(HERE / 'moved'), file.unlink()",
        PATH,
    ),
    "file_outside_the_project": silent("open('/opt/data/a.csv'), open('a.csv')"),
    "keys_that_an_export_has": silent(
        "shop = Variable.get('shop', deserialize_json=True)\nshop['db']['port'], shop.get('zone')\n"
        "if 'zone' in shop: shop['zone']"
    ),
    "defaults_that_are_converted": silent(
        "int(Variable.get('n', 3)), str(Variable.get('dry', False)).lower()\n"
        "ids = Variable.get('ids', [])\nif isinstance(ids, str): ids = ids.split()"
    ),
    "handler_for_a_key": silent("try: Variable.get('a', deserialize_json=True)['b']\nexcept KeyError: pass"),
}


@pytest.fixture(scope="module")
def shop(new_project):
    return new_project().ini(airflow_variables_files="variables.json")


@pytest.fixture(scope="module")
def verdicts(shop):
    env = {"PYTHONPATH": str(shop.path / "site-packages")}
    return Verdicts(shop, ITEM, FAILING, WARNING, SILENT, files=FILES, env=env)


@each(FAILING)
def test_what_python_refuses_fails(verdicts, name):
    verdicts.assert_fails(name)


@each(WARNING)
def test_what_is_likely_wrong_warns(verdicts, name):
    verdicts.assert_warns(name)


@each(SILENT)
def test_a_look_alike_passes(verdicts, name):
    verdicts.assert_silent(name)


def test_no_value_of_an_export_is_shown(verdicts):
    assert "secret-north" not in verdicts.run.output


def test_no_method_of_a_path_that_changes_a_file_is_run(shop, verdicts):
    assert shop.read("dags/sql/late.sql") == "select 1"
    assert not (shop.path / "dags/moved").exists()
