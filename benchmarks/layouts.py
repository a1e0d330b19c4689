"""The two layouts, by their labels in the tables."""

import torch

LAYOUTS = {"channels-first": torch.contiguous_format, "channels-last": torch.channels_last}
