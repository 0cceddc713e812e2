"""After any edits, a cached run finds what a cold run finds."""

import importlib.util
import random
import re
import shutil

from support import healthy, source, zipped

FACTORY = """
    import glob, os, yaml
    from common import POOL
    for path in sorted(glob.glob(os.path.dirname(__file__) + "/specs/*.yaml")):
        with DAG(f"{name}_{{yaml.safe_load(open(path))['id']}}", schedule=None):
            BashOperator(task_id="t", bash_command="sql/query.sh", pool=os.environ.get("POOL_{name}", POOL))
"""
CONTENTS = {
    "dags/common.py": ["POOL = 'default_pool'", "POOL = 'other'", "POOL = 1 / 0"],
    "dags/specs/one.yaml": ["id: x", "id: y", "id: ["],
    "dags/specs/two.yaml": ["id: x", "id: z"],
    "dags/sql/query.sh": ["echo {{ ds }}", "echo {{ ds", "echo {{ nowhere }}"],
    "dags/.airflowignore": ["b.py", "c.py"],
    **{
        f"dags/{name}.py": [source(FACTORY.format(name=name)), healthy("same"), healthy(name, "import gone")]
        for name in "abc"
    },
}
# A file that fails with what it saw, so that any stale entry shows in the findings.
WITNESS = """
import ctypes, glob, importlib.machinery, importlib.resources, os, pathlib, sys
def error_of(function, argument):
    try:
        function(argument)
    except Exception as error:
        return str(error)
raise ValueError(repr({}))
"""
LIBRARIES = {
    "site-packages/packed/__init__.py": "",
    "site-packages/copying.py": "import os\nVALUE = dict(os.environ).get('COPIED')",
    "site-packages/seeking.py": "import os\nVALUE = [name for name in os.environ if name.startswith('OTHER_')]",
    "site-packages/typed.py": """
        from pydantic_settings import BaseSettings
        class Settings(BaseSettings):
            retries: int = 1
        VALUE = Settings(_env_prefix="acme_").retries
    """,
}


def text(path, *contents):
    return lambda project, env, state: project.write({path: contents[state]})


def present(path):
    def edit(project, env, state):
        if state:
            project.write({path: ""})
        else:
            (project.path / path).unlink(missing_ok=True)

    return edit


def folder(path):
    def edit(project, env, state):
        shutil.rmtree(project.path / path, ignore_errors=True)
        if state:
            (project.path / path).mkdir(parents=True)

    return edit


def link(path, *targets):
    def edit(project, env, state):
        (project.path / path).unlink(missing_ok=True)
        (project.path / path).symlink_to(targets[state])

    return edit


def variable(name):
    return lambda project, env, state: env.update({name: "2"}) if state else env.pop(name, None)


# What a witness looks at, and the edit that puts it in state 0 or 1.
KINDS = {
    "above_link": ("open('linked/../tables').read()", text("teams/tables", "a", "b")),
    "above_home": (
        "open(os.environ['AIRFLOW_HOME'] + '/dags/../dbt/models').read()",
        text("dbt/models", "a", "b"),
    ),
    "moved_link": ("open('current').read()", link("current", "teams/one/x", "teams/two/x")),
    "broken_link": ("os.readlink('nowhere')", link("nowhere", "a", "b")),
    "listing_above_link": ("os.listdir('linked/../listed')", present("teams/listed/new")),
    "listing_sizes": ("[entry.stat().st_size for entry in os.scandir('sized')]", text("sized/x", "a", "bb")),
    "listing_by_descriptor": ("[names for _, _, names, _ in os.fwalk('walked')]", present("walked/deep/new")),
    "resources": (
        "sorted(x.name for x in importlib.resources.files('kit').iterdir())",
        present("dags/kit/new"),
    ),
    "pattern": ("glob.glob('walked/**/*.sql', recursive=True)", present("walked/deep/new.sql")),
    "written": ("open('logs/x.log', 'a').close()", folder("logs")),
    "made_folder": ("os.mkdir('out/x') or os.rmdir('out/x')", folder("out")),
    "copied_environment": ("__import__('copying').VALUE", variable("COPIED")),
    "sought_prefix": ("__import__('seeking').VALUE", variable("OTHER_NAME")),
    "own_prefix": ("[name for name in os.environ if name.startswith('OWN_')]", variable("OWN_NAME")),
    "bytes_variable": ("os.environb.get(b'BYTES')", variable("BYTES")),
    "edited_library": (
        "__import__('edited').VALUE",
        text("site-packages/edited/__init__.py", "VALUE = 1", "VALUE = 22"),
    ),
    "native": ("ctypes.CDLL(None).access(b'teams/flag', 0)", present("teams/flag")),
    "native_outside": (
        "ctypes.CDLL(None).access(os.environb[b'DATA'] + b'/deep/flag', 0)",
        present("../data/deep/flag"),
    ),
    "native_variable": ("ctypes.CDLL(None).getenv(b'FOR_C') != 0", variable("FOR_C")),
    "certificates": (
        "error_of(__import__('ssl').SSLContext(16).load_verify_locations, 'ca.pem')",
        present("ca.pem"),
    ),
    "shared_library": ("error_of(ctypes.CDLL, 'libshop.so.1')", present("../libraries/libshop.so.1")),
    "data_of_library": (
        "importlib.resources.files('packed').joinpath('data/x').read_text()",
        text("site-packages/packed/data/x", "a", "b"),
    ),
    "module_of_library": ("error_of(__import__, 'packed.part')", present("site-packages/packed/part.py")),
    "member_of_zip": (
        "sys.path.append('code.zip') or error_of(__import__, 'member')",
        text("code.zip", zipped({"other.py": ""}), zipped({"member.py": ""})),
    ),
    "sought_module": (
        "bool(importlib.machinery.PathFinder.find_spec('sought', ['teams']))",
        present("teams/sought.py"),
    ),
}
if importlib.util.find_spec("pydantic_settings"):
    KINDS["typed_settings"] = "__import__('typed').VALUE", variable("ACME_RETRIES")
ROUNDS = 6


def edit_a_dag_or_its_data(project, env, chance):
    name = chance.choice(sorted(CONTENTS))
    path, action = project.path / name, chance.choice(["write", "write", "write", "delete", "rename", "set"])
    if action == "set":
        env[f"POOL_{chance.choice('abc')}"] = chance.choice(["default_pool", "odd"])
    elif action == "write" or not path.exists():
        project.write({name: chance.choice(CONTENTS[name][1:])})
    elif action == "delete":
        path.unlink()
    else:
        shutil.move(path, path.with_stem(f"{path.stem}_moved"))


def test_after_any_edits_a_cached_run_finds_what_a_cold_run_finds(project):
    chance, env = random.Random(8), {"PYTHONPATH": str(project.path / "site-packages")}
    env["DATA"] = str(project.write({"../data/old": ""}).path.parent / "data")
    env["LD_LIBRARY_PATH"] = str(project.write({"../libraries/old": ""}).path.parent / "libraries")
    project.write({name: texts[0] for name, texts in CONTENTS.items()} | LIBRARIES)
    project.write({f"dags/{kind}.py": source(WITNESS.format(seen)) for kind, (seen, _) in KINDS.items()})
    project.write({"dags/steady.py": healthy("steady"), "dags/kit/__init__.py": "", "walked/deep/old": ""})
    project.write({"teams/one/x": "one", "teams/two/x": "two", "teams/listed/old": ""})
    (project.path / "linked").symlink_to("teams/one")
    # Each kind of edit is made in one round, and undone in a later one.
    turns = {kind: sorted(chance.sample(range(1, ROUNDS), 2)) for kind in KINDS}
    for _, edit in KINDS.values():
        edit(project, env, 0)
    reused, seen = 0, {kind: set() for kind in KINDS}
    for turn in range(ROUNDS):
        for kind, (_, edit) in KINDS.items():
            if turn in turns[kind]:
                edit(project, env, turn == turns[kind][0])
        cached, cold = (project.smoke("-v", *flags, env=env) for flags in (["--airflow-cache"], []))
        assert (cached.outcomes, cached.failures) == (cold.outcomes, cold.failures)
        reused += int(re.search(r"(\d+) reused", cached.output)[1])
        for kind in KINDS:
            seen[kind].add(re.search(rf"(?m)^dags/{kind}\.py:\d+: .*", cold.output)[0])
        for _ in range(2 if turn < ROUNDS - 1 else 0):
            edit_a_dag_or_its_data(project, env, chance)
    assert [kind for kind in KINDS if len(seen[kind]) < 2] == []
    assert reused >= len(KINDS) * 2
    unrelated = project.smoke("-v", "--airflow-cache", env=env | {"RUN_ID": "2"})
    assert re.findall(r"(?m)^    dags/(\w+)\.py - ", unrelated.output) == ["copied_environment"]
