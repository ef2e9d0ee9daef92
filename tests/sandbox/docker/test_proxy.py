"""The proxy lets through only the hosts of an allowlist."""

import pytest

from shellcamp.sandbox.docker.proxy import allows


@pytest.mark.parametrize(
    ("entry", "allowed", "refused"),
    [
        ("a.example", "a.example", "b.a.example"),
        ("*.example", "a.b.example", "badexample"),
        ("192.0.2.0/24", "192.0.2.7", "192.0.3.7"),
        ("2001:db8::/32", "2001:db8::1", "192.0.2.7"),
    ],
)
def test_allowlist_entries(entry, allowed, refused):
    assert allows(entry, allowed) and not allows(entry, refused)
