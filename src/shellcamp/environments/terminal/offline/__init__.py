"""Verifiers that need no network: what they download is fetched once, before any rollout starts."""
