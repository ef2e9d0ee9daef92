"""The model that an agent talks to: messages go in, a reply comes out, and every turn is recorded.

Read `recorder.py` first. It gets each reply from a `Responder`, of which there are two main ones:

- `tokens.py` joins a renderer (`rendering/`) to a sampler, and keeps the ids that RL trains on.
- `chat_api.py` asks an OpenAI-compatible server, with the help of the other `chat_*` modules.

`endpoint.py` offers the recorded model to an outside program. `structured_chat.py` asks a server for a
checked JSON object, for the commands that write, review or judge tasks.
"""
