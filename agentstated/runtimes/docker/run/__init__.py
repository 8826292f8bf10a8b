"""Making a container from the arguments of `docker run`."""
