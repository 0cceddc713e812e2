"""A name means one thing in the source tree, so a reader who searches for it finds that thing."""

import ast
from collections import Counter
from pathlib import Path

import pytest_windtunnel

MODULES = [path for path in Path(pytest_windtunnel.__file__).parent.rglob("*.py") if path.stem != "__init__"]


def repeated(names):
    return [name for name, count in Counter(names).items() if count > 1]


def test_no_two_files_share_a_name():
    assert repeated(path.name for path in MODULES) == []


def test_no_two_classes_share_a_name():
    nodes = [node for path in MODULES for node in ast.walk(ast.parse(path.read_bytes()))]
    assert repeated(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef)) == []
