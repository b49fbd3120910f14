"""`python -m blend DEVICE` fails unless the extension agrees with torch on that device."""

import sys

import torch
from torchvision.transforms.functional import hflip

from blend import blend

device = sys.argv[1]
image = torch.rand(3, 37, 41, device=device)
torch.testing.assert_close(blend(image, hflip(image), 0.25), torch.lerp(image, hflip(image), 0.25))
print(f"blend agrees with torch on {device}")
