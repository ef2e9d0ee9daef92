"""Addresses are parsed, and shown without their credentials."""

import pytest

import shellcamp
from shellcamp.core.addresses import host_and_port, without_credentials


@pytest.mark.parametrize("login", ["", "token@", "user:word@", "user:w@rd@", "a@b.invalid:word@"])
def test_no_part_of_a_login_stays_in_a_message(login):
    said = "cannot fetch 'https://{}git.invalid/a@1/b' (ask git@git.invalid, or use file:///c@2)"
    assert without_credentials(said.format(login)) == said.format("")


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        (" Mirror.test ", ("mirror.test", 0)),
        ("mirror.test:3142", ("mirror.test", 3142)),
        ("http://user:p@ss@10.1.2.3:8080/simple", ("10.1.2.3", 8080)),
        ("10.1.2.3/16", ("10.1.0.0/16", 0)),
    ],
)
def test_entries_of_allow_hosts(entry, expected):
    assert host_and_port(entry) == expected


@pytest.mark.parametrize(
    "entry", ["", "*", "10.0.0.0/33", "10.0.0", "10.0.0.0/8:80", "a:b", "a:0", "fd00::/8"]
)
def test_a_bad_entry_is_refused_by_name(entry):
    with pytest.raises(shellcamp.InputError, match=r"sandbox\.allow_hosts"):
        shellcamp.load_recipe(None, {"sandbox.allow_hosts": [entry]})
