"""Write a checkpoint as a whole model, which needs neither peft nor its base."""

from pathlib import Path

from shellcamp.engine.chat import load_chat
from shellcamp.engine.loading import load_network
from shellcamp.engine.weights import write_model
from shellcamp.recipe import ModelSettings


def write_merged(settings: ModelSettings, folder: Path) -> None:
    chat, network = load_chat(settings), load_network(settings)
    stored = network.state_dict()
    tensors = [*network.named_parameters(), *network.named_buffers()]  # Tied weights come once.
    write_model(network, {name: each.detach() for name, each in tensors if name in stored}, folder)
    chat.save(folder)
