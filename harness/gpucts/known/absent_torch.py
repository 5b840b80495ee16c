"""A placeholder for torch, with which worker modules can be imported just to read their lines and names."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Anything(ModuleType):
    """Stands for any module, class or function. It can be called, subclassed and used in an annotation."""

    def __getattr__(self, name: str) -> "_Anything":
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, child := _Anything(name))
        return child

    def __call__(self, *arguments: object, **keywords: object) -> "_Anything":
        return self

    __or__ = __ror__ = __getitem__ = __call__

    def __iter__(self) -> Any:
        return iter(())

    def __mro_entries__(self, bases: object) -> tuple[type, ...]:
        return ()


class _Importer:
    def find_spec(self, name: str, *rest: object) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if name.partition(".")[0] == "torch" else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Anything(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def install() -> None:
    """Makes every later `import torch` give the placeholder. Call it only in a throwaway process."""
    sys.meta_path.insert(0, _Importer())
