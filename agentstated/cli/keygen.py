"""Make an age key. The private key goes to a new file that only you can read; the public key is printed.

examples:
  agentstated keygen -o ~/.config/agentstated/key.txt
"""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from agentstated.cli import terminal
from agentstated.errors import Exit, RefusedError
from agentstated.redact.keyring import write_key
from agentstated.settings import Settings


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="it must not exist yet")
    parser.add_argument("--json", action="store_true", help="print the public key and the file as an object")


def run(args: Namespace, settings: Settings) -> int:
    path = Path(args.output).absolute()
    try:
        public = write_key(path)
    except FileExistsError:
        raise RefusedError(
            f"{path} exists, and may be the only key to a session: choose another file"
        ) from None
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
