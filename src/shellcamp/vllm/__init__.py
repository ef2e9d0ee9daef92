"""vLLM servers as a sampler. Nothing here needs torch, or vLLM itself."""
