"""The storage formats, and float64 NumPy that reads them as the docs describe."""

import numpy as np

from jaxfused import compact, master_weights, stochastic_rounding


def smallest(inner, **options):
    return master_weights(compact(inner), bits=24, **options)


def rounded_int8(inner, **options):
    return stochastic_rounding(compact(inner), **options)


def numpy_moments(codes, scales):
    signed, codes = codes.dtype == np.int8, np.asarray(codes).astype(np.int64)
    scales = np.repeat(np.asarray(scales, np.float64), codes.shape[-1] // scales.shape[-1], -1)
    magnitude = codes % 128 if signed else codes
    values = 2.0 ** (scales + magnitude // 8 - 127) * (1 + magnitude % 8 / 8)
    even = (magnitude < 8) & (signed | (scales == 0))
    values = np.where(even, 2.0 ** (scales - 126) * magnitude / 8, values)
    return np.where(codes < 0, -values, values)


def numpy_weights(params, remainders):
    shift = 16 - 8 * remainders.dtype.itemsize
    bits = np.asarray(params).view(np.uint16).astype(np.int64) * 2**16
    bits += np.asarray(remainders).astype(np.int64) * 2**shift
    return bits.astype(np.uint32).view(np.float32)


def distance(got, expected, start=0):
    """Over the size of `expected - start`."""
    got, expected, start = (np.asarray(x).astype(np.float64) for x in (got, expected, start))
    return np.linalg.norm(got - expected) / np.linalg.norm(expected - start)
