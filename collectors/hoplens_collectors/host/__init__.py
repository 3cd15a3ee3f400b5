"""Inside the host: CPUs, memory, interrupts and PCIe."""
