"""What the `check` command runs: small problems on the real devices, against answers that are made another way."""

from .probe import Probe
from .suite import all_probes

__all__ = ["Probe", "all_probes"]
