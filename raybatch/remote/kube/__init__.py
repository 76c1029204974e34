"""Runs each job on a cluster of its own, as a RayJob in a Kubernetes namespace. Begin with rayjobs.py."""
