import pytest
from plan.history import commit, git

from pytest_windtunnel.plan.repository import find_repository


@pytest.fixture
def repository(project):
    return commit(
        project, {"dags/a.py": "1\n", "dags/b.py": "2\n", "dags/c.py": "3\n", ".gitignore": "*.log\n"}
    )


def refusal(ref, folder):
    with pytest.raises(pytest.UsageError) as error:
        find_repository(ref, [folder])
    return str(error.value)


def test_an_unknown_ref_is_a_usage_error_with_the_command_to_fetch_it(repository):
    run = repository.run("--airflow-plan=origin/main", "--dag-folder=dags").expect(4)
    assert "run `git fetch origin main:refs/remotes/origin/main`" in run.output
    assert "git knows no commit '--all'" in refusal("--all", repository.path)


def test_no_repository_and_no_git_are_told_apart(project, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(project.path.parent))
    assert "needs a git repository" in refusal("main", project.path)
    monkeypatch.setenv("PATH", str(project.temp))
    assert "needs git, and there is none on the PATH" in refusal("main", project.path)


def test_a_shallow_clone_without_a_merge_base_is_told_to_deepen(repository):
    git(repository, "commit", "-q", "--allow-empty", "-m", "more")
    clone = repository.temp / "clone"
    git(repository, "clone", "-q", "--depth=1", "--no-single-branch", f"file://{repository.path}", str(clone))
    assert "no merge base. The clone is shallow: run `git fetch --unshallow`" in refusal("origin/main", clone)


def test_two_commits_of_a_pull_requests_merge_are_enough(repository):
    git(repository.write({"dags/b.py": "ours\n"}), "commit", "-qam", "ours")
    git(repository, "checkout", "-q", "main")
    git(repository.write({"dags/c.py": "theirs\n"}), "commit", "-qam", "theirs")
    git(repository, "merge", "-q", "--no-edit", "change")
    clone = repository.temp.resolve() / "clone"
    git(repository, "clone", "-q", "--depth=2", f"file://{repository.path}", str(clone))
    assert find_repository("HEAD^1", [clone]).changed_paths(repository.temp).files == {f"{clone}/dags/b.py"}


def test_changes_count_from_the_merge_base_whether_they_are_committed_or_not(repository):
    git(repository, "rm", "-q", "dags/a.py")
    git(repository, "commit", "-qm", "ours")
    git(repository, "checkout", "-q", "main")
    git(repository.write({"dags/c.py": "theirs\n"}), "commit", "-qam", "theirs")
    git(repository, "checkout", "-q", "change")
    repository.write(
        {"dags/b.py": "edited\n", "dags/é\n.py": "new\n", "dags/run.log": "", "dags/c.py": "3\n"}
    )
    index = (repository.path / ".git/index").read_bytes()
    changed = find_repository("main", [repository.path]).changed_paths(repository.temp)
    dags = repository.path.resolve() / "dags"
    assert changed.deleted == {f"{dags}/a.py"}
    assert changed.modified == {f"{dags}/b.py"}
    assert changed.added == {f"{dags}/é\n.py"}
    assert (repository.path / ".git/index").read_bytes() == index
