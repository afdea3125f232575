"""Runs a trained model on a user's inputs."""
