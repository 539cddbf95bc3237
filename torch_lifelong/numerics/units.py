"""The units in which the columns of wide rows are compared."""

import math

import torch

from torch_lifelong.numerics.moments import Moments

# Columns are in one unit if the ninth decile of their standard deviations is at most the first of
# these multiples of the median, beyond what chance gives. From the second on, each has its own.
SPREADS = (2.0, 4.0)
# Rectified features, such as a ReLU's, are mostly near zero and sometimes large. The standard
# deviations that a sample shows then differ much more.
RECTIFIED_SPREADS = (8.0, 20.0)
# A column is in a unit of its own if its standard deviation is LARGER times the ninth decile, or
# SMALLER times less than the median.
LARGER, SMALLER = 8.0, 100.0
# On a few rows a column can be that small by chance, so it must also be less likely than this.
CHANCE = 1e-4


def in_common_units(moments: Moments) -> Moments:
    """Give one variance to all columns that seem to be in the same unit.

    A network's features are in one unit, and dividing each by its standard deviation on a few rows
    only adds noise. A table's columns may each have their own, and those keep their variances.
    The moments may have a leading dimension over tasks.
    """
    varies = moments.inverse_scale() > 0
    logs = moments.variance[..., :-1].where(varies, torch.nan).log() / 2
    median, decile = logs.nanquantile(logs.new_tensor([0.5, 0.9]), -1, keepdim=True)
    dof = (moments.n_rows[..., None] - 1).clamp_min(1)
    # The logarithm of a standard deviation has a standard error of about 1 / sqrt(2 dof).
    spread = ((decile - median).square() - 1.28**2 / (2 * dof)).clamp_min(0).sqrt()
    # Features are taken as rectified if nine tenths are positive on average, but not by far.
    levels = (moments.mean[..., :-1] * moments.inverse_scale()).where(varies, torch.nan)
    lowest, typical = levels.nanquantile(logs.new_tensor([0.1, 0.5]), -1, keepdim=True)
    is_rectified = (lowest > 0) & (typical < 3)
    bounds = logs.new_tensor([SPREADS, RECTIFIED_SPREADS]).log()
    low, high = bounds[1].where(is_rectified, bounds[0]).split(1, -1)
    own_share = ((spread - low) / (high - low)).clamp(0, 1)
    gaps = logs - median
    is_small = gaps < (math.log(CHANCE) / dof).clamp_max(-math.log(SMALLER))
    is_quiet = is_rectified & (levels < 1.25)  # it has hardly fired on these rows
    is_apart = (logs - decile > math.log(LARGER)) | (is_small & ~is_quiet)
    variance = (2 * (median + gaps.where(is_apart, own_share * gaps))).exp().where(varies, 0.0)
    return moments._replace(variance=torch.cat([variance, moments.variance[..., -1:]], -1))
