"""This plain PyTorch script trains a small classifier. It knows nothing of Tenure."""

import argparse
import time
import zlib

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.003)
parser.add_argument("--epochs", type=int, default=3600)
parser.add_argument("--delay", type=float, default=0.05, help="seconds to sleep in each step")
parser.add_argument("--log", default="log.txt")
args = parser.parse_args()

torch.manual_seed(0)
points = torch.randn(1280, 8)
labels = (points[:, 0] * points[:, 1] > 0).long()
loader = DataLoader(TensorDataset(points, labels), batch_size=64, shuffle=True)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)

with open(args.log, "w") as log:
    for epoch in range(args.epochs):
        for x, y in loader:
            loss = nn.functional.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            time.sleep(args.delay)
        weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
        line = f"epoch {epoch}: loss {loss:.4f}, weights {zlib.crc32(weights.tobytes()):08x}"
        print(line)
        print(line, file=log, flush=True)
