"""An outside agent program in a sandbox, and the way from it to the model."""
