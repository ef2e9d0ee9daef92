"""A tiny tokenizer, a scripted sampler, and the training examples that their turns give."""

from shellcamp import AgentSettings, Rollout
from shellcamp.core.records import Key, Sample
from shellcamp.models.recorder import RecordingModel
from shellcamp.recipe import SamplingSettings
from shellcamp.train.examples import to_examples
from tests.support.tiny_models import make_tokenizer

TOKENIZER = make_tokenizer()
END = TOKENIZER.eos_token_id


def encode(text):
    """Return the ids of a text, without special tokens."""
    return TOKENIZER.encode(text, add_special_tokens=False)


class Scripted:
    """A sampler that returns the given lists of ids in turn, and keeps each prompt in `prompts`."""

    def __init__(self, *replies):
        self.replies, self.prompts = list(replies), []

    async def sample(self, prompt, settings, *, stop, seed, rollout=0):
        self.prompts.append(list(prompt))
        ids = self.replies.pop(0)[: settings.max_tokens]
        return Sample(ids=ids, logprobs=[-0.5] * len(ids), versions=(3, 3))


def recording(responder):
    """Return a model that records a responder's turns, with default settings."""
    return RecordingModel(responder, SamplingSettings(), AgentSettings(), 0)


def examples_of(model):
    """Return the training examples of the turns that a model has recorded."""
    return to_examples(Rollout(key=Key(task="t"), turns=model.turns, stop="submitted"), 1.0)


def trained(example):
    """Return the ids of an example that have a weight."""
    return [token for token, weight in zip(example.ids, example.weights, strict=True) if weight]
