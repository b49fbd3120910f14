"""Contains the runner for a Kubernetes cluster, which needs the `kubernetes` extra."""
