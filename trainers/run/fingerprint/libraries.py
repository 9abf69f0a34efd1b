"""Which code is a library's. A fingerprint names such code, and does not look into it."""

import functools
import importlib.util
import inspect
import sys
import sysconfig
from pathlib import Path
from typing import Any

_FRAMEWORK = ("torchgrid", "torch", "torchrl", "tensordict", "numpy")


class Libraries:
    """The standard library and the installed packages.

    Args:
        code: What the user passed. Its own package is user code, even if that is installed.
    """

    def __init__(self, code: Any) -> None:
        while isinstance(code, functools.partial):
            code = code.func
        self._user_package = str(getattr(code, "__module__", "")).partition(".")[0]

    def include(self, module_name: str) -> bool:
        """Return whether the module is a library's."""
        package = module_name.partition(".")[0]
        if package in _FRAMEWORK or package in sys.builtin_module_names:
            return True
        if package in ("__main__", "__mp_main__"):  # in a worker, that file is the executor's
            return False
        file = _file_of(module_name)
        if file is None:
            return False
        if {"site-packages", "dist-packages"} & set(file.parts):
            return package != self._user_package
        return file.is_relative_to(sysconfig.get_path("stdlib"))

    def name_of(self, code: Any) -> str | None:
        """Return the full name of a library's class or function, if that name leads back to it.

        One that was made at run time, such as a decorator's wrapper, has no such name.
        """
        module_name = str(code.__module__)
        if not self.include(module_name):
            return None
        found: Any = sys.modules.get(module_name)
        for name in code.__qualname__.split("."):
            found = inspect.getattr_static(found, name, None)
        if getattr(found, "__func__", found) is code or module_name == "builtins":
            return f"{module_name}.{code.__qualname__}"
        return None


def _file_of(module_name: str) -> Path | None:
    """Return where a module is, or its package if it has no file yet. This imports nothing."""
    package = module_name.partition(".")[0]
    file = getattr(sys.modules.get(module_name), "__file__", None)
    file = file or getattr(sys.modules.get(package), "__file__", None)
    if file is None and package and package not in sys.modules:
        spec = importlib.util.find_spec(package)
        file = spec.origin if spec else None
    return Path(file) if file else None
