pytest_plugins = ["gpucts.plugin"]
