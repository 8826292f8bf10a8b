"""How many made-up secrets masking finds in transcripts, how many false alarms it raises, and its speed.

Run from the checkout: python -m benchmarks.detection [FOLDER...]
The folders hold ordinary code and prose, and default to Python's library and the installed packages.
"""

import argparse
import os
import sys
import sysconfig
import time
import zlib
from collections import Counter
from pathlib import Path

from agentstated.redact.masker import Masker
from agentstated.settings import MIB
from tests.redact import labelled

SUFFIXES = {
    ".py",
    ".js",
    ".ts",
    ".c",
    ".h",
    ".go",
    ".rs",
    ".java",
    ".rb",
    ".pm",
    ".sh",
    ".md",
    ".rst",
    ".txt",
}
SUFFIXES |= {".yaml", ".yml", ".toml", ".json", ".xml", ".html", ".cfg"}
# These hold made-up credentials on purpose, and finding one is no false alarm.
NOT_ORDINARY = ("test", "example", "fixture", "sample")
LEAST_FOUND, MOST_ALARMS_IN_10_MIB = 0.95, 1


def ordinary_files(folders, held_out, limit):
    """Half of the files are for tuning, and half are held out. A checksum of the name decides."""
    paths = {
        (zlib.crc32(os.fsencode(path.name)), path)
        for folder in map(Path, folders)
        for path in folder.rglob("*")
        if path.suffix in SUFFIXES and not any(word in str(path).lower() for word in NOT_ORDINARY)
    }
    seen = set()
    for checksum, path in sorted(paths):
        if checksum % 2 == held_out and limit > 0 and path.is_file():
            size = path.stat().st_size
            if size < MIB // 4 and (path.name, size) not in seen:
                seen.add((path.name, size))
                limit -= size
                yield path


def measure(args, held_out):
    masker, missed, count = Masker({}), Counter(), 0
    for template, line, secret in labelled.samples(
        labelled.HELD_OUT if held_out else labelled.TUNING, args.each
    ):
        count += 1
        if not labelled.is_found(masker, line, secret):
            missed[template] += 1
    size, seconds, alarms = 0, 0.0, []
    for path in ordinary_files(args.folders, held_out, args.mib * MIB):
        line = labelled.transcript_line(path.read_text(errors="replace"))
        began = time.process_time()
        spans = masker.scan(line, "transcript").spans
        size, seconds = size + len(line), seconds + time.process_time() - began
        alarms += [
            f"{path.name}: {name}: {line[max(0, start - 40) : end][:120]}" for start, end, name in spans
        ]
    found, rate = 1 - missed.total() / count, len(alarms) * 10 * MIB / size
    print(
        f"{'held out' if held_out else 'tuning'}: {found:.1%} of {count} found; "
        f"{len(alarms)} false alarms in {size / MIB:.0f} MiB ({rate:.2f} in 10 MiB); "
        f"{size / MIB / seconds:.0f} MiB/s"
    )
    if args.verbose:
        print(*(f"missed {n} of {args.each}: {text}" for text, n in missed.most_common()), *alarms, sep="\n")
    return found >= LEAST_FOUND and rate <= MOST_ALARMS_IN_10_MIB


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folders", nargs="*", default=[sysconfig.get_path(name) for name in ("stdlib", "purelib")]
    )
    parser.add_argument("--part", choices=("tuning", "held-out"))
    parser.add_argument("--each", type=int, default=60, help="secrets for each template")
    parser.add_argument("--mib", type=int, default=100, help="the most ordinary text in each part")
    parser.add_argument("--verbose", action="store_true", help="list the misses and the false alarms")
    args = parser.parse_args()
    parts = [args.part == "held-out"] if args.part else [False, True]
    passed = [measure(args, held_out) for held_out in parts]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
