"""Imported whenever the bridge's interpreter starts: its torch then says that it was built for HIP."""

import importlib.machinery
import re
import sys
from pathlib import Path


class VersionLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        # From the file's name, because asking HIP would start it before the workers are forked.
        module.hip = re.search(r"libamdhip64\.so\.(\d+\.\d+\.\d+)", Path("/proc/self/maps").read_text())[1]
        module.rocm, module.cuda = module.hip.rpartition(".")[0], None


class VersionFinder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "torch.version":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        spec.loader = VersionLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, VersionFinder)
