"""Programs that run in a sandbox, on its Python (3.8 or newer). shellcamp only copies them."""
