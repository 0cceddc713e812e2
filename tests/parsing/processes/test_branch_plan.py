"""Which branch is made for which files."""

import random

import pytest

from pytest_windtunnel.parsing.processes.branch_plan import Demand, LibraryKnowledge, Routes
from pytest_windtunnel.parsing.spies.library_spies import LoadedModules

NOTHING = frozenset()


@pytest.fixture
def knowledge():
    known = LibraryKnowledge()
    imports = {"numpy": [], "pandas": ["numpy"], "geo": ["pandas"], "boto": [], "tiny": []}
    known.learn(
        LoadedModules(imports, {"numpy": 0.1, "pandas": 0.3, "geo": 0.01, "boto": 0.2, "tiny": 0.001})
    )
    return known


def test_the_branch_that_saves_most_comes_first_with_all_that_its_files_share(knowledge):
    waiting = {
        "a": Demand(("tiny", "geo", "boto")),
        "b": Demand(("geo", "tiny")),
        "c": Demand(("tiny", "boto")),
    }
    assert knowledge.propose(waiting, NOTHING) == (("tiny", "geo"), ("a", "b"))


def test_a_library_weighs_only_what_is_not_loaded_yet(knowledge):
    waiting = {"a": Demand(("geo",)), "b": Demand(("geo",))}
    assert knowledge.propose(waiting, knowledge.modules_of(["pandas"])) is None


def test_one_file_gets_a_branch_only_if_it_is_parsed_again(knowledge):
    assert knowledge.propose({"a": Demand(("pandas",))}, NOTHING) is None
    assert knowledge.propose({"a": Demand(("pandas",), 1.5)}, NOTHING).libraries == ("pandas",)


def test_a_refusal_covers_the_libraries_that_import_the_refused_one(knowledge):
    knowledge.refuse(["numpy"])
    assert knowledge.allowed(["geo", "boto", "numpy"]) == ("boto",)


def test_after_a_save_a_library_that_failed_gets_another_chance(knowledge):
    knowledge.refuse(["numpy"])
    knowledge.refuse(["boto"], for_good=True)
    knowledge.reconsider_refusals()
    assert knowledge.allowed(["geo", "boto"]) == ("geo",)


def test_an_early_branch_is_only_for_a_heavy_library_of_most_files(knowledge):
    seen = [("pandas", "tiny"), ("pandas", "tiny"), *[("boto", "tiny")] * 3]
    assert knowledge.propose_early(seen, seen, NOTHING) == "boto"
    assert knowledge.propose_early(seen, seen[:3], NOTHING) == ""


def test_the_heavy_parts_of_a_library_are_those_that_can_be_loaded_without_it():
    known = LibraryKnowledge()
    imports = {"client.core": ["client"], "client": ["client.core"], "operator": ["client"], "other": []}
    known.learn(LoadedModules(imports, dict.fromkeys(imports, 0.1), slow=list(imports)))
    assert known.with_parts(("operator",)) == ("operator", "client")


def test_recalled_routes_give_the_same_first_branch():
    recalled = LibraryKnowledge()
    recalled.recall(Routes({"a": [["x"], ["y", "z"]], "b": [["x"], ["y", "z"]], "c": [["x"]]}))
    waiting = {path: Demand(libraries) for path, libraries in recalled.expected.items()}
    assert recalled.propose(waiting, NOTHING) == (("x",), ("a", "b", "c"))


@pytest.mark.parametrize("seed", range(20))
def test_no_file_is_offered_a_library_that_it_does_not_ask_for(knowledge, seed):
    dice = random.Random(seed)
    names = ["numpy", "pandas", "geo", "boto", "tiny"]
    waiting = {str(number): Demand(tuple(dice.sample(names, dice.randint(2, 5)))) for number in range(8)}
    proposal = knowledge.propose(waiting, NOTHING)
    assert proposal.libraries
    assert all(set(proposal.libraries) <= set(waiting[path].libraries) for path in proposal.paths)
