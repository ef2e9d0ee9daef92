"""Local PyTorch models: loading, sampling and checkpoints."""
