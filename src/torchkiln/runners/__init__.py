"""Contains the runners, each of which runs a command in an image on a device. `table.py` lists them."""
