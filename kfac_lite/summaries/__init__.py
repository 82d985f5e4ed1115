"""TensorBoard summaries, reduced on the device and written without TensorFlow.

`statistics` and `histograms` need only JAX. `Writer` needs the ``summaries`` extra.
"""

from kfac_lite.summaries._reductions import (
    Histogram,
    Statistics,
    histograms,
    statistics,
)
from kfac_lite.summaries._writer import Writer

__all__ = ["Histogram", "Statistics", "Writer", "histograms", "statistics"]
