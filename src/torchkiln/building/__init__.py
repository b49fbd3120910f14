"""From a row and its lock to an image on the engine."""
