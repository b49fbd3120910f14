"""Tests an image: it inspects it, trains in it, tries its CUDA libraries, starts it and runs the user's tests."""
