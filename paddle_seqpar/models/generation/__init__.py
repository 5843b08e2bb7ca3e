"""Generation. A model gives a `Stepper`; sampling and beam search, on the host, know nothing else of it."""

from .beams import beam_search
from .decoder import DecoderStepper
from .sampling import sample
from .stepper import Stepper

__all__ = ["DecoderStepper", "Stepper", "beam_search", "sample"]
