"""A cluster for each job, as a RayJob in a Kubernetes namespace. rayjobs.py shows the whole way."""
