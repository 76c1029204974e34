"""The process and the cluster that a job runs in: Ray, the console, secrets, caches and optional packages."""
