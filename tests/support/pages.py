"""Reads and runs the fenced samples of the README and the docs."""

import contextlib
import io
import pathlib
import re
import textwrap

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def samples(page):
    found = re.findall(r"^ *```(.*)\n((?s:.*?))^ *```$", page.read_text(), re.MULTILINE)
    return [(language, textwrap.dedent(sample)) for language, sample in found]


def run_samples(page):
    """The names that the Python samples define, and (shown, printed) for each output shown.

    A `text` sample is an output if the sample before it is Python.
    """
    names, outputs, printed = {}, [], None
    for language, sample in samples(page):
        if language == "text" and printed:
            outputs.append((sample, printed.getvalue()))
        printed = io.StringIO() if language == "python" else None
        if printed:
            with contextlib.redirect_stdout(printed):
                exec(sample, names)
    return names, outputs
