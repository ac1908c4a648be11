"""A tiny autoencoder. Its dropout makes the weights depend on the state of the generator."""

import torch
from task import WIDTH


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = torch.nn.Linear(WIDTH, 32)
        self.dropout = torch.nn.Dropout(0.2)
        self.decode = torch.nn.Linear(32, WIDTH)

    def forward(self, rows):
        guess = self.decode(self.dropout(self.encode(rows).tanh()))
        return {"loss": (guess - rows).square().mean()}
