"""Run an outside agent's program in a task's sandbox, and carry its HTTP requests to the model.

`agent_program.py` is the host's side, and is the place to start. `inside/relay.py` runs in the sandbox.
"""
