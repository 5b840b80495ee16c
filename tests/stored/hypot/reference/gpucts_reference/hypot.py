import numpy as np

from gpucts_reference.formats import Format
from gpucts_reference.interval import Floats, Interval


def allowed(x: Floats, y: Floats, number: Format) -> Interval:
    """For finite inputs whose result does not overflow. CUDA documents 3 ulp; the reference adds one."""
    right = np.sqrt(x.astype(np.longdouble) ** 2 + y.astype(np.longdouble) ** 2).astype(np.float64)
    tolerance = 4 * np.maximum(number.eps * right, number.smallest_subnormal)
    return Interval.between(right, right - tolerance, right + tolerance)
