"""SSME in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import nn


class Recurrent(nn.Module):
    """The cells are written out, so that the compiler fuses them and the first step has no
    product with a zero state."""

    def __init__(self, classes, d, k, encoder):
        super().__init__()
        gate_rows, self.encoder = k * {"rnn": 1, "gru": 3, "lstm": 4}[encoder], encoder
        self.input, self.recurrent = nn.Linear(d, gate_rows), nn.Linear(k, gate_rows, bias=False)
        self.decoder = nn.Linear(k, classes)

    def forward(self, x1, x2):
        gates1, gates2 = self.input(x1), self.input(x2)
        if self.encoder == "rnn":
            s2 = F.relu(gates2 + self.recurrent(F.relu(gates1)))
        elif self.encoder == "gru":
            s1 = run_gru_cell(gates1, torch.zeros_like(gates1), 0)
            s2 = run_gru_cell(gates2, self.recurrent(s1), s1)
        else:
            s1, cell = run_lstm_cell(gates1, 0)
            s2 = run_lstm_cell(gates2 + self.recurrent(s1), cell)[0]
        return self.decoder(F.dropout(s2, 0.2))


def run_gru_cell(gates, recurrent, state):
    reset, update, _ = (gates + recurrent).sigmoid().chunk(3, 1)
    candidate = (gates.chunk(3, 1)[2] + reset * recurrent.chunk(3, 1)[2]).tanh()
    return candidate + update * (state - candidate)


def run_lstm_cell(gates, cell):
    input_gate, forget, candidate, output = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output.sigmoid() * cell.tanh(), cell


class PlainSSME(nn.Module):
    """The paper's architecture. A row with several answers still has one softmax."""

    def __init__(self, entities, relations, d=200, k=512, class_multiple=1, encoder="rnn"):
        """`class_multiple` pads both decoders with unused classes, which aligns their products."""
        super().__init__()
        self.entities, self.relations = nn.Embedding(entities, d), nn.Embedding(2 * relations, d)
        self.entity_module = Recurrent(entities + -entities % class_multiple, d, k, encoder)
        self.relation_module = Recurrent(relations + -relations % class_multiple, d, k, encoder)
        for table in (self.entities, self.relations):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, entity, relation, answers, triples):
        scores = self.entity_module(self.entities(entity), self.relations(relation))
        if answers.shape[1] == 1:
            loss = F.cross_entropy(scores, answers[:, 0])
        else:
            present = answers >= 0
            losses = scores.float().logsumexp(1, True) - scores.gather(1, answers.clamp(min=0))
            loss = (losses * present).sum() / present.sum()
        scores = self.relation_module(self.entities(triples[0]), self.entities(triples[2]))
        return loss + F.cross_entropy(scores, triples[1])
