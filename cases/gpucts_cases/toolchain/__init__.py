"""The runtime compiler and the device math library: NVRTC or hiprtc."""
