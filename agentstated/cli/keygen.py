"""Make an age key. The private key goes to a new file that only you can read; the public key is printed.

examples:
  agentstated keygen -o ~/.config/agentstated/key.txt
"""

import json
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

import pyrage

from agentstated.cli import terminal
from agentstated.errors import Exit, RefusedError
from agentstated.settings import Settings
from agentstated.state.directory import make_private


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="it must not exist yet")
    parser.add_argument("--json", action="store_true", help="print the public key and the file as an object")


def run(args: Namespace, settings: Settings) -> int:
    path = Path(args.output).absolute()
    identity = pyrage.x25519.Identity.generate()
    public = str(identity.to_public())
    make_private(path.parent)
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise RefusedError(
            f"{path} exists, and may be the only key to a session: choose another file"
        ) from None
    with open(descriptor, "w") as file:
        file.write(f"# public key: {public}\n{identity}\n")
        file.flush()
        os.fsync(descriptor)
    if args.json:
        terminal.print_json({"public_key": public, "identity_file": str(path)})
        return Exit.OK
    print(f"""# Keep a copy of the private key elsewhere: without it nothing can be restored.
[encryption]
# On every host that captures.
recipients = ["{public}"]
# Only on hosts that read or restore.
identity_file = {terminal.safe(json.dumps(str(path), ensure_ascii=False))}""")
    return Exit.OK
