"""The images that a Dockerfile names are found and replaced."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shellcamp.sandbox.images.dockerfile import images_in, replace_images


@pytest.mark.parametrize(
    ("text", "images"),
    [
        ("# FROM no\n  from --platform=linux/amd64 a:1 as One\nFROM one\nFROM scratch", ["a:1"]),
        ("ARG V=3\nARG B\nFROM \\\n  python:${V}-${B:-slim} AS b\nCOPY --from=b / /", ["python:3-slim"]),
        ("FROM a\nCOPY --chown=1 --from=r.example/uv:1 /uv /\nCOPY --from=0 / /", ["a", "r.example/uv:1"]),
        ("FROM a\nRUN --mount=type=bind,from=b,target=/b tool --from=c", ["a", "b"]),
        ("FROM a\nRUN python -c '\\\n# why\n\nfrom os import path'\nFROM b", ["a", "b"]),
        ("FROM a\nRUN python <<'END'\nfrom os import path\nEND\nRUN echo $((1 <<2))\nFROM b", ["a", "b"]),
    ],
)
def test_the_images_of_a_dockerfile(text, images):
    assert images_in(text) == images
    assert images_in(replace_images(text, lambda name: f"new/{name}")) == [f"new/{name}" for name in images]


@settings(derandomize=True, max_examples=300)
@given(st.lists(st.sampled_from(["FROM ", "RUN ", "COPY ", "--from=", "a", " as ", "\\", "\n", "#", " <<a"])))
def test_replacing_no_image_changes_no_dockerfile(words):
    assert replace_images("".join(words), lambda name: name) == "".join(words)
