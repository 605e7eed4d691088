"""The power meters of Linux and Android devices, read through a runner. NVML is in `energy`."""
