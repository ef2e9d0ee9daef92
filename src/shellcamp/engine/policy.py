"""A local model, ready to answer an agent."""

from shellcamp.core.settings import ModelSettings
from shellcamp.engine.loading import load_model
from shellcamp.engine.sampler import LocalSampler
from shellcamp.engine.threads import compute
from shellcamp.models.tokens import TokenResponder


class LocalPolicy:
    def __init__(self, settings: ModelSettings) -> None:
        self.model = load_model(settings)
        self.sampler = LocalSampler(self.model.network, max(settings.cache_tokens, self.model.context))
        self.responder = TokenResponder(self.model.renderer, self.sampler, self.model.context)

    @classmethod
    async def load(cls, settings: ModelSettings) -> "LocalPolicy":
        return await compute(cls, settings)
