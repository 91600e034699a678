"""NIST's certified nonlinear regressions (Statistical Reference Datasets), read in place.

The files are not part of this project. `DUALFLAT_NIST_DIR` names the folder that holds them.
"""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jax.numpy import arctan, cos, exp, pi, sin

import dualflat as dfl


def _saturation(b, x):
    return b[0] * (1 - exp(-b[1] * x))


def _chwirut(b, x):
    return exp(-b[0] * x) / (b[1] + b[2] * x)


def _two_peaks(b, x):
    peaks = sum(b[i] * exp(-(((x - b[i + 1]) / b[i + 2]) ** 2)) for i in (2, 5))
    return b[0] * exp(-b[1] * x) + peaks


def _three_decays(b, x):
    return sum(b[i] * exp(-b[i + 1] * x) for i in (0, 2, 4))


def _rational(b, x):
    degree = len(b) // 2
    numerator = sum(b[k] * x**k for k in range(degree + 1))
    return numerator / (1 + sum(b[degree + k] * x**k for k in range(1, degree + 1)))


def _enso(b, x):
    cycles = ((12, b[1], b[2]), (b[3], b[4], b[5]), (b[6], b[7], b[8]))
    return b[0] + sum(c * cos(2 * pi * x / t) + s * sin(2 * pi * x / t) for t, c, s in cycles)


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": _saturation,
    "Chwirut1": _chwirut,
    "Chwirut2": _chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1": _two_peaks,
    "Gauss2": _two_peaks,
    "Gauss3": _two_peaks,
    "Hahn1": _rational,
    "Kirby2": _rational,
    "Lanczos1": _three_decays,
    "Lanczos2": _three_decays,
    "Lanczos3": _three_decays,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": _saturation,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[0] * exp(-b[2] * x[1]),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
    "Thurber": _rational,
}

DIRECTORY = os.environ.get("DUALFLAT_NIST_DIR")


class Problem(NamedTuple):
    name: str
    x: np.ndarray
    y: np.ndarray
    starts: np.ndarray
    certified: np.ndarray
    certified_stderr: np.ndarray

    def residuals(self, b):
        return MODELS[self.name](b, self.x) - self.y

    def solve(self, start, units=1.0, **options):
        """Solve for the parameters divided by `units`."""
        return dfl.least_squares(lambda b: self.residuals(b * units), start / units, **options)


def load(name):
    lines = (Path(DIRECTORY) / f"{name}.dat").read_text().splitlines()
    table = np.loadtxt([line.split("=")[1] for line in lines[40:60] if "=" in line]).T
    y, *x = np.loadtxt(lines[60:]).T
    y = np.log(y) if name == "Nelson" else y
    return Problem(name, np.squeeze(x), y, table[:2], table[2], table[3])


def digits(value, certified):
    """The number of correct significant digits in the worst entry, up to the 11 certified."""
    return -np.log10(np.maximum(np.max(np.abs(np.asarray(value) / certified - 1)), 1e-11))
