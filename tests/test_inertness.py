import re

PROBE = """
    import logging, os, sys, warnings

    def test_state():
        print("airflow", [name for name in sys.modules if name.partition(".")[0] == "airflow"])
        print("environment", [name for name in os.environ if "AIRFLOW" in name or "WINDTUNNEL" in name])
        print("logging", logging.root.level, len(logging.root.handlers))
        print("warnings", warnings.filters)
        print("files", os.listdir(os.environ["TMPDIR"]))
        warnings.warn("one warning")

    def test_failure():
        assert 1 == 2
"""


def test_a_run_that_uses_no_feature_looks_the_same_as_one_without_the_plugin(project):
    project.write({"test_probe.py": PROBE})
    ours, plain = (project.run("-s", *flags).expect(1).output for flags in ([], ["-pno:pytest_windtunnel"]))
    assert "airflow []" in ours
    assert "files []" in ours
    volatile = r"(?m)^plugins:.*$|in \d+\.\d+s|=+"
    assert re.sub(volatile, "", ours) == re.sub(volatile, "", plain)


def test_a_run_that_uses_no_feature_loads_neither_the_corpus_nor_the_checks(project):
    test = """
        import sys

        def test_modules():
            layers = {name.split(".")[1] for name in sys.modules if name.startswith("pytest_windtunnel.")}
            assert not layers & {"corpus", "checks", "running"}
    """
    project.write({"test_probe.py": test}).run().expect(0)
