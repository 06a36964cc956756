"""Trains a convolutional net, a batch a step. Its saved activations take 1 GiB."""

import sys

import torch
from torch import nn

CHANNELS = 32


def block(inputs: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, CHANNELS, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(CHANNELS), nn.ReLU(inplace=True))


torch.manual_seed(0)
with torch.device("cuda"):
    blocks = [block(3), *(block(CHANNELS) for _ in range(15))]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(CHANNELS, 10))
    images, labels = torch.randn(64, 3, 64, 64), torch.randint(10, (64,))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

for step in range(int(sys.argv[1])):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    print("step", step, loss.item())
print("checksum", sum(weight.detach().abs().sum().item() for weight in model.parameters()))
