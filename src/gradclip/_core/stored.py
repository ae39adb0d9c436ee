"""The names under which the first release pickled the Reports of JAX, TensorFlow and Keras."""

from gradclip._traced.report import Packed
from gradclip._traced.report import TracedReport as Snapshot

__all__ = ["Packed", "Snapshot"]
