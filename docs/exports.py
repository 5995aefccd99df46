"""Tells mkdocstrings the public names. It reads the source, where `__all__` is computed."""

from typing import Any

import griffe

import jaxfused


class Exports(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        pkg.exports = list(jaxfused.__all__)
