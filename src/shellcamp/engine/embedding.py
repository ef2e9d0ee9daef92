"""Compare texts by the embeddings of a BERT-like model."""

from collections.abc import Sequence

import torch
from transformers import AutoModel, AutoTokenizer, logging

from shellcamp.core.errors import ShellcampError


def similarities(model_name: str, pairs: Sequence[Sequence[str]]) -> list[float]:
    """Give the cosine between the two texts of each pair. A text's embedding is that of its first token."""
    logging.disable_progress_bar()
    try:
        tokenizer = AutoTokenizer.from_pretrained(model_name, trust_remote_code=False)
        model = AutoModel.from_pretrained(model_name, dtype=torch.float32, trust_remote_code=False).eval()
    except (OSError, ValueError) as error:
        raise ShellcampError(f"cannot load the embedding model {model_name}: {error}") from error

    def embed(text: str) -> torch.Tensor:
        tokens = tokenizer(text, truncation=True, return_tensors="pt")
        return torch.as_tensor(model(**tokens).last_hidden_state[:, 0])  # [1, hidden]

    with torch.inference_mode():
        return [float(torch.cosine_similarity(embed(first), embed(second))) for first, second in pairs]
