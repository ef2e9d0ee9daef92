"""The witness: evidence that a verifier's tests really ran, and that its own script wrote the reward.

`inside/` runs in the sandbox beside the verifier, and writes a journal. `install.py` puts it there,
`evidence.py` parses the journal, and `findings.py` decides what counts against the agent. Read
`findings.py` first.
"""
