"""Evidence from the verifier's side that its tests really ran, and that its own script wrote the reward.

`inside/` runs in the sandbox and writes a journal. `laying` puts it there, `evidence` reads the journal, and
`findings` decides what counts against the agent.
"""
