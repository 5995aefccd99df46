"""Checks what a strict build lets pass: a name without an entry, and a table left as text."""

import json
import pathlib
import sys

import jaxfused

index = json.loads(pathlib.Path(sys.argv[1], "search", "search_index.json").read_text())["docs"]
places = {entry["location"] for entry in index}
if missing := [x for x in jaxfused.__all__ if f"docs/api.html#jaxfused.{x}" not in places]:
    sys.exit(f"The API reference lacks {', '.join(missing)}.")
if raw := [entry["location"] for entry in index if "|---" in entry["text"]]:
    sys.exit(f"A table is not rendered at {raw[0]}. Put a blank line before it.")
