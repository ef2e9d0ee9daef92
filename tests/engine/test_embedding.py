"""An embedding model tells how similar two texts are."""

import pytest

pytestmark = pytest.mark.heavy


def test_a_text_is_most_similar_to_itself(tmp_path):
    import transformers

    from shellcamp.engine.embedding import similarities
    from tests.support.tiny_models import make_tokenizer

    tokenizer = make_tokenizer()
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(tokenizer), initializer_range=1.0, **shape)
    transformers.BertModel(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    same, other = similarities(str(tmp_path), [("a file", "a file"), ("a file", "the folder")])
    assert same == pytest.approx(1, abs=1e-5) and other < same - 1e-3
