"""Compares the speed of promalloc with that of Kubernetes and Nomad."""
