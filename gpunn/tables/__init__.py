"""From a raw table to a network's inputs."""
