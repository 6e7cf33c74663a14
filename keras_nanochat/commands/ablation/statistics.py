"""Standard errors, tests of differences between groups of seeds, and power-law fits."""

import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95


class Difference(NamedTuple):
    """A difference of means, and the half-width of its confidence interval if that is known."""

    mean: float
    standard_error: float | None
    margin: float | None
    paired_seeds: int


class PowerLaw(NamedTuple):
    """The curve `coefficient * flops ** exponent`."""

    coefficient: float
    exponent: float
    exponent_standard_error: float | None


def compute_standard_error(values: Collection[float]) -> float | None:
    """Returns the standard error of the mean, or None for a single value."""
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def estimate_difference(values: Mapping[int, float], baseline: Mapping[int, float]) -> Difference:
    """Returns `values - baseline`, both given by seed, with a t interval.

    With two or more seeds in common, it uses their differences, in which the effect of a seed on
    both runs cancels. Otherwise it treats the groups as independent samples of equal variance.
    """
    from scipy import stats  # It is slow to import.

    differences = [value - baseline[seed] for seed, value in values.items() if seed in baseline]
    if (standard_error := compute_standard_error(differences)) is not None:
        paired_seeds, mean = len(differences), statistics.fmean(differences)
        degrees_of_freedom = paired_seeds - 1
    else:
        samples = [np.array(list(group.values())) for group in (values, baseline)]
        paired_seeds, mean = 0, float(samples[0].mean() - samples[1].mean())
        if not (degrees_of_freedom := len(values) + len(baseline) - 2):
            return Difference(mean, None, None, paired_seeds)
        variance = sum(((x - x.mean()) ** 2).sum() for x in samples) / degrees_of_freedom
        standard_error = math.sqrt(variance * (1 / len(values) + 1 / len(baseline)))
    margin = float(stats.t.ppf((1 + CONFIDENCE) / 2, degrees_of_freedom)) * standard_error
    return Difference(mean, standard_error, margin, paired_seeds)


def fit_power_law(flops: Sequence[float], values: Sequence[float]) -> PowerLaw:
    """Fits a line to the logarithms. Two points give no standard error."""
    from scipy import stats

    line = stats.linregress(np.log(flops), np.log(values))
    standard_error = float(line.stderr) if len(flops) > 2 else None
    return PowerLaw(math.exp(line.intercept), float(line.slope), standard_error)
