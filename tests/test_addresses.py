import pytest

from shellcamp.core.addresses import without_credentials


@pytest.mark.parametrize("login", ["", "token@", "user:word@", "user:w@rd@", "a@b.invalid:word@"])
def test_no_part_of_a_login_stays_in_a_message(login):
    said = "cannot fetch 'https://{}git.invalid/a@1/b' (ask git@git.invalid, or use file:///c@2)"
    assert without_credentials(said.format(login)) == said.format("")
