"""Reading a raw table's columns, and turning them into a network's inputs."""
