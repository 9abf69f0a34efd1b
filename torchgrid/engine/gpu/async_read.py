"""Reading a tensor from a device without waiting for the device."""

from typing import Any

import torch
from torch import Tensor


class AsyncRead:
    """An asynchronous copy of a small tensor to the host.

    An ordinary read waits until the device has nothing left to do. This one waits only for the work
    that was queued before it was made.
    """

    def __init__(self, values: Tensor) -> None:
        self._arrival: Any = None
        if values.is_meta:  # which has no values
            self._values = torch.zeros_like(values, device="cpu")
            return
        self._values = values.to("cpu", non_blocking=True, copy=True)
        if not values.is_cpu:
            gpu = torch.get_device_module(values.device)
            self._arrival = gpu.Event()
            self._arrival.record(gpu.current_stream(values.device))

    def read(self) -> Any:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._values.tolist()
