"""SFT and RL."""
