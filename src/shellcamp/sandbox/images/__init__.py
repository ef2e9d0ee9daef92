"""The images that sandboxes run on: how they are pulled, built, replaced by substitutes, and cached.

Read `resolver.py` first. It turns what a task names into an `Image`, with the help of a back end's `Builder`
and of `cache.py`. `shared_bases.py` finds what the Dockerfiles of a set have in common. `host.py` and
`python.py` make the two built-in images from this machine's own programs, and `kit.py` makes a Python that
can be mounted into any image. A substitute is what the user puts in an image's place with `--image`.
"""
