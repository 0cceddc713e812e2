from support import healthy

MAKERS = {
    "folder": "import os; os.makedirs(Variable.get('a')); open(Variable.get('a') + '/x', 'w').close()",
    "nested": "import pathlib; (pathlib.Path(__file__).parent / 'out' / Variable.get('b')).mkdir(parents=True)",
    "file": "open(f'kept/{Variable.get(\"c\").upper()}.log', 'a').close()",
    "program": "import os; os.system('touch ' + Variable.get('d'))",
    "existing": "open(Variable.get('mine'), 'a').close()",
}


def test_what_a_file_makes_from_a_placeholder_is_gone_after_the_run(project):
    project.write({f"dags/{name}.py": healthy(name, code) for name, code in MAKERS.items()})
    project.write({"kept/own.txt": "", "placeholder__mine__": "mine"})
    project.write({"test_bag.py": "def test_bag(dag_bag): assert 'nested' in dag_bag.dags"})
    before = set(project.path.rglob("*"))
    for arguments in (["--airflow-smoke", "-k", "integrity"], []):
        run = project.run("--dag-folder=dags", "-pno:cacheprovider", *arguments).expect(0)
        assert "5 files ran on placeholders" in run.output
        assert {path for path in project.path.rglob("*") if "__pycache__" not in path.parts} == before
