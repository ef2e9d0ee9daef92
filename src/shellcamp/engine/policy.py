"""A local model, ready to answer an agent."""

from shellcamp.engine.loading import LocalModel, load_model
from shellcamp.engine.sampler import LocalSampler
from shellcamp.engine.threads import compute
from shellcamp.models.tokens import TokenResponder
from shellcamp.recipe import ModelSettings


class LocalPolicy:
    def __init__(self, model: LocalModel, cache_tokens: int) -> None:
        self.model = model
        self.sampler = LocalSampler(model.network, max(cache_tokens, model.chat.context))
        self.responder = TokenResponder(model.chat.renderer, self.sampler, model.chat.context)

    @classmethod
    async def load(cls, settings: ModelSettings) -> "LocalPolicy":
        return await compute(lambda: cls(load_model(settings), settings.cache_tokens))
