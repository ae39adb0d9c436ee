"""Keeps a tensor for the log without its graph, and without waiting for its device."""

import numbers
from typing import Any

import torch
from torch import Tensor

from gradclip._core.log import Value, keep_array
from gradclip.torch._device.traits import is_capturing
from gradclip.torch._device.transfer import Transfer


def keep_tensor(value: Any) -> Value:
    """The copy to the host is queued ahead of the step's own, so it has arrived when that has."""
    if not isinstance(value, Tensor):
        return keep_array(value)
    value = value.detach()
    if hasattr(value, "to_local"):  # gathering a DTensor would need every rank to record it
        value = value.to_local()
    wide = value.reshape(()).to(torch.promote_types(value.dtype, torch.float32))
    transfer = Transfer([wide], value.device)
    if transfer.has_values() and not is_capturing(value.device):
        transfer.send()
    return lambda: transfer.open()[0]


def rate_of(optimizer: Any) -> Value | None:
    """The learning rate of the first group, which is the one that trainers show."""
    rate = None if optimizer is None else optimizer.param_groups[0].get("lr")
    if isinstance(rate, Tensor):
        return keep_tensor(rate) if rate.numel() == 1 else None
    return float(rate) if isinstance(rate, numbers.Real) else None
