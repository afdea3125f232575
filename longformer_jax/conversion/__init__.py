"""Makes a short model long, and checks the result."""
