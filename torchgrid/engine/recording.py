"""The key under which a compiled function is cached."""

import hashlib
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only


class Recording(TorchDispatchMode):
    """A digest of every operation and constant in one eager call.

    It is the cache key. Unlike a hash of source files, it changes exactly when the computation
    does, in a user's own game too, and games that compute the same thing share one build.
    """

    def __init__(self, arguments: list[Tensor]) -> None:
        super().__init__()
        self.digest = hashlib.sha256()
        self.operations = 0
        self._seen: dict[int, tuple[int, Tensor]] = {}  # holding the tensor keeps its id unique
        self._name_all(arguments)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations += 1
        self.note(func, (args, kwargs))
        result = func(*args, **(kwargs or {}))
        self._name_all(result)
        return result

    def note(self, operation: Any, operands: Any) -> None:
        self.digest.update(f"{operation}{tree_map_only(Tensor, self._name, operands)}".encode())

    def _name(self, tensor: Tensor) -> str:
        if id(tensor) not in self._seen:
            with _disable_current_modes():
                self.digest.update(tensor.cpu().numpy().tobytes())
            self._name_all(tensor)
        return f"t{self._seen[id(tensor)][0]}"

    def _name_all(self, values: Any) -> None:
        for tensor in tree_leaves(values):
            if isinstance(tensor, Tensor):
                self._seen.setdefault(id(tensor), (len(self._seen), tensor))
                self.digest.update(f"{tensor.dtype}{tensor.shape}{tensor.device}".encode())
