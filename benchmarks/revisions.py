"""Record the fingerprints and sizes of the built-in modules and networks, after their code was edited.

Name each one that now computes something else: it gets a new revision, and its runs are trained again. The others keep
their revisions and their finished runs.
"""

import argparse
import json
from pathlib import Path

from rsrepro.catalog import revisions
from rsrepro.models import listing
from rsrepro.records import digest
from rsrepro.studies.load import PAPERS, load_study


def write(path: Path, entries: dict[str, list]) -> None:
    lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(entries.items())]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("changed", nargs="*", metavar="NAME", help="an entry or file whose meaning has changed")
    changed = parser.parse_args().changed
    fingerprints = revisions.all_fingerprints()
    if unknown := set(changed) - fingerprints.keys():
        parser.error(f"There is no entry {', '.join(sorted(unknown))}.")
    recorded = {}
    for name, value in fingerprints.items():
        earlier, number = revisions.recorded_revisions().get(name, ("", 1))
        recorded[name] = [value, number + (name in changed)]
        if value != earlier:
            print(f"{name}: revision {recorded[name][1]}")
    write(revisions.RECORD, recorded)
    revisions.recorded_revisions.cache_clear()

    specs = listing.built_in_models([load_study(paper) for paper in PAPERS])
    write(listing.RECORD, {name: [digest(spec.identity()), *listing.size_of(spec)] for name, spec in specs.items()})


if __name__ == "__main__":
    main()
