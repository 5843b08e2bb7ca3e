"""The built-in models. They read like single-device code; the chunk loop and the linears do the rest."""

from .build import build_model
from .parameters import Placement, placement

__all__ = ["Placement", "build_model", "placement"]
