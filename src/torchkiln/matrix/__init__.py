"""Reads versions.toml into rows. Nothing here needs a Docker engine or a network."""

from torchkiln.matrix.claims import claims_from
from torchkiln.matrix.ids import select, session_of
from torchkiln.matrix.loading import load
from torchkiln.matrix.schema import json_schema

__all__ = ["claims_from", "json_schema", "load", "select", "session_of"]
