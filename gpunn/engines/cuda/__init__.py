"""The GPU's engines: `eager`, `graph` and `fused`."""
