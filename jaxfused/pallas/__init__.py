"""Runs one launch: the same elementwise program over many leaves. Private.

`kernel` and `memory` import Mosaic GPU, so they are imported only when a launch is lowered.
"""
