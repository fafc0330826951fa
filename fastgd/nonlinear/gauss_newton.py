"""The QR factorisation of a curve's Jacobian, which has twice as many accurate digits as J'J."""

import numpy as np

from fastgd import budget
from fastgd.nonlinear.residuals import ResidualFunction
from fastgd.runtime.memory import Array


def compute_qr_factor(curve: ResidualFunction, x: Array, free: Array) -> Array:
    """Return R of the QR factorisation of [J r], over the `free` parameters."""
    row_mask = np.append(free, True)
    r_factor: Array = np.zeros((row_mask.sum(), row_mask.sum()))
    for rows in curve.iterate_row_blocks(x, curve.block_size):
        budget.charge_work(0)
        finite_rows = np.nan_to_num(rows[row_mask].T, posinf=0, neginf=0)
        r_factor = np.linalg.qr(np.vstack([r_factor, finite_rows]), mode="r")
    return r_factor


def compute_gauss_newton_step(curve: ResidualFunction, x: Array, free: Array) -> Array:
    """Return the Gauss-Newton step in the `free` parameters."""
    r_factor, step = compute_qr_factor(curve, x, free), np.zeros(x.size)
    if np.isfinite(r_factor).all():
        scales = np.abs(r_factor[:, :-1]).max(axis=0, initial=1e-300)
        step[free] = np.linalg.lstsq(r_factor[:, :-1] / scales, -r_factor[:, -1], 1e-13)[0] / scales
    return step
