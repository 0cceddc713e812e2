import email
import importlib.metadata
from contextlib import ExitStack

import pytest

from pytest_windtunnel.compat import package_metadata
from support import healthy

TEXTS = [
    "Metadata-Version: 2.1\nName: a\n",
    "Metadata-Version: 2.1\nName: a\nLicense: one\n        two\n\n\nA description\n\nName: b\n",
    "Metadata-Version: 2.1\nName: a\nno header\nVersion: 1\n\nA description",
    "Metadata-Version: 2.1\r\nName: a\r\n\r\nA description\n\nin two parts",
    "Subject: a mail\n\nIts body",
]


def parts_of(message):
    return message.items(), message.get_payload()


@pytest.mark.parametrize("text", TEXTS)
def test_a_text_is_parsed_as_without_the_shortcut_whatever_became_of_an_earlier_result(text):
    expected = parts_of(email.message_from_string(text))
    with ExitStack() as patches:
        package_metadata.install(patches)
        del email.message_from_string(text)["Name"]
        assert parts_of(email.message_from_string(text)) == expected


def test_every_installed_package_keeps_its_metadata():
    expected = [package.metadata.json for package in importlib.metadata.distributions()]
    with ExitStack() as patches:
        package_metadata.install(patches)
        package_metadata.parse_all()
        assert [package.metadata.json for package in importlib.metadata.distributions()] == expected


def test_files_that_go_through_all_packages_find_them_parsed(project):
    code = """
        import importlib.metadata, sys
        shortcut = sys.modules["pytest_windtunnel.compat.package_metadata"]
        before = shortcut.number_parsed()
        assert "pytest" in [package.metadata["Name"] for package in importlib.metadata.distributions()]
        print(shortcut.number_parsed() - before, file=open("parsed", "a"))
    """
    project.write({f"dags/f{n}.py": healthy(f"f{n}", code) for n in range(6)})
    project.smoke("-k", "integrity").expect(0)
    assert project.read("parsed").split() == ["0"] * 6
