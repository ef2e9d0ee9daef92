"""The presets of outside agents. They run in the sandbox, with those agents' packages."""
