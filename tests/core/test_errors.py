"""An error keeps its class and its attributes, whatever its constructor takes."""

import pickle

import pytest

from shellcamp.campaign.jobs import JobFailed
from shellcamp.core.errors import InputError
from shellcamp.environments.openenv.client import MessageRejected
from shellcamp.vllm.server import Refused


@pytest.mark.parametrize(
    "error",
    [InputError("no"), Refused("no", 400), JobFailed("host", "no"), MessageRejected("no", invalid=True)],
)
def test_an_error_takes_more_words_and_crosses_to_another_process(error):
    error.add_to_message(", and more")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), "no, and more", vars(error))
