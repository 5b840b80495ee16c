"""Starts the fork server in the interpreter under test, with only gpucts's own packages added to it."""

import json
import sys
import tempfile
from importlib.machinery import ModuleSpec, PathFinder


class _OurPackages:
    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None


def _start(
    packages: dict[str, str],
    path: list[str] | None,
    scratch: str | None,
    listener: int | None,
    modules: list[str],
) -> None:
    sys.path[:] = path or [folder for folder in sys.path if f"{folder}/start.py" != __file__]
    tempfile.tempdir = scratch  # the run removes this folder, which a killed worker could not do
    # Just before the usual search, so that a site's own import hooks still come first.
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _OurPackages(packages))

    if listener is None:
        from gpucts.worker import foreground

        foreground.main()
    else:
        from gpucts.worker import forkserver

        forkserver.main(listener, modules, scratch)


if __name__ == "__main__":
    _start(**json.loads(sys.argv.pop()))
