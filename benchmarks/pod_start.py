"""How long each form delays the start of a pod that resumes a typical session, from a MinIO on its node.

Run as root, with minio on PATH: python -m benchmarks.pod_start
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from benchmarks.measuring import Targets
from benchmarks.start import FILES, MOST_SECONDS, PROJECT, write_session
from tests.kubernetes.site import FORMS, TEAM, installed, new_name
from tests.rig import node


def start(site, template):
    """Seconds from asking for the pod until its command began, and the digest of what that found."""
    script = f"echo $EPOCHREALTIME; cat {PROJECT}/*.jsonl src/*/* 2>/dev/null | md5sum"
    template["spec"]["containers"][0]["command"] = ["bash", "-c", script]
    asked = time.time()
    pod = site.start(template)
    began, digest, _ = pod.ended().log().split()
    pod.delete()
    pod.gone()
    return float(began) - asked, digest


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", type=int, default=2000)
    parser.add_argument("--runs", type=int, default=15)
    args = parser.parse_args()
    taken = {kind: [] for kind in ("plain", *FORMS)}
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict("os.environ", no_proxy=node.ADDRESS, NO_PROXY=node.ADDRESS),
        installed(Path(folder)) as site,
        patch.dict("os.environ", site.bucket.aws_env),
    ):
        workspace = new_name()
        digest = write_session(site.bucket.store(), f"{TEAM}/{workspace}", args.checkpoints)
        for _ in range(args.runs):
            plain = site.template("daemonset", "") | {"metadata": {"labels": {"agentstated.enable": "false"}}}
            taken["plain"].append(start(site, plain)[0])
            for form in FORMS:
                seconds, found = start(site, site.template(form, "", workspace))
                if found != digest:
                    sys.exit(f"the {form} restored the wrong files")
                taken[form].append(seconds)
    median = {kind: statistics.median(seconds) * 1000 for kind, seconds in taken.items()}
    print(f"5 MiB transcript, {FILES} files, {args.checkpoints:,} checkpoints; medians of {args.runs}")
    targets = Targets()
    targets.add("start of a pod that is left alone", median["plain"], "ms")
    targets.add(
        "added by the DaemonSet", median["daemonset"] - median["plain"], "ms", most=MOST_SECONDS * 1000
    )
    targets.add("added by the sidecar", median["sidecar"] - median["plain"], "ms")
    return targets.report()


if __name__ == "__main__":
    sys.exit(main())
