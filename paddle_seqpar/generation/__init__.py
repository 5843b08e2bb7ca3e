"""Generation. A model gives a `Stepper`; sampling and beam search, on the host, know nothing else of it."""

from .beams import beam_search
from .decoder import DecoderStepper
from .sampling import sample
from .stepper import Stepper
from .t5 import T5Stepper

__all__ = ["DecoderStepper", "Stepper", "T5Stepper", "beam_search", "sample"]
