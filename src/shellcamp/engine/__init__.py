"""Run PyTorch models in this process: load them, sample from them, and write their weights.

Read `loading.py` first, then `sampler.py`. The sampler gets its logits from `decoders.py`, which caches
prefixes in `prefix_tree.py`, and it draws tokens with `drawing.py`. The learner in `train/` shares
`attention.py`, `head.py` and `linear.py` with the sampler. On a CPU it also shares the forward pass of
`fused.py`, and the frozen weights themselves (`joined.py`). All their work runs on one thread (`threads.py`).
Qwen3.5 has a forward pass of its own, in `hybrid.py`, and `forward.py` picks the learner's.
`devices.py` and `memory.py` fit the defaults to the machine.

Throughout, `network` is a transformers causal language model, and comments give shapes as [tokens, hidden].
"""
