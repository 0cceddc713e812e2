import shutil

import pytest

POOL = """
    import os, sqlite3
    import pytest

    @pytest.mark.db_test
    @pytest.mark.parametrize("number", range(2))
    def test_ready(number):
        path = os.environ["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"].removeprefix("sqlite:///")
        (slots,) = sqlite3.connect(path).execute("SELECT slots FROM slot_pool").fetchone()
        with open("seen.txt", "a") as seen:
            print(path, slots, file=seen)
"""


def templates(cache):
    return sorted(cache.glob("pytest-windtunnel/databases/*.db"))


def seen(project):
    return [line.split() for line in project.read("seen.txt").splitlines()]


@pytest.fixture(scope="module")
def first_run(new_project):
    project = new_project().write({"test_pool.py": POOL})
    cache = project.path / "cache"
    project.run("-n2", env={"XDG_CACHE_HOME": str(cache)}).expect(0)
    return project, cache


@pytest.fixture
def cache(first_run, project):
    project.write({"test_pool.py": POOL})
    return shutil.copytree(first_run[1], project.path / "cache")


def test_workers_build_one_template_and_each_gets_a_copy(first_run):
    project, cache = first_run
    assert len(templates(cache)) == 1
    assert len({path for path, _ in seen(project)}) == 2


def test_a_sound_template_is_used_as_it_is(project, cache):
    (template,) = templates(cache)
    written = template.stat().st_mtime_ns
    project.run(env={"XDG_CACHE_HOME": str(cache)}).expect(0)
    assert (templates(cache), template.stat().st_mtime_ns) == ([template], written)


def test_a_damaged_template_is_rebuilt(project, cache):
    (template,) = templates(cache)
    damaged = template.read_bytes().replace(b"slot_pool", b"slot_poop")
    template.write_bytes(damaged)
    project.run(env={"XDG_CACHE_HOME": str(cache)}).expect(0)
    assert template.read_bytes() != damaged


def test_an_option_that_decides_the_contents_gets_its_own_template(project, cache):
    project.run(
        env={"XDG_CACHE_HOME": str(cache), "AIRFLOW__CORE__DEFAULT_POOL_TASK_SLOT_COUNT": "7"}
    ).expect(0)
    assert (len(templates(cache)), seen(project)[0][1]) == (2, "7")


def test_a_cache_that_cannot_be_written_is_done_without(project):
    project.write({"test_pool.py": POOL, "a_file": ""})
    project.run(env={"XDG_CACHE_HOME": str(project.path / "a_file")}).expect(0)
    assert seen(project)[0][1] == "128"
