"""Faults that take a second torch to make."""

from faults import inspect_target, levels


def test_a_later_install_that_replaces_torch_is_found(engine, torch_image):
    found = inspect_target(engine, torch_image, "torch-replaced")
    assert levels(found) == {"torch-version": "error"}
    assert found.contents.torch == "2.0.1"
