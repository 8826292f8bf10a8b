"""What 2,000 watched folders cost through watchdog's backend, and through its public `Observer`.

A recursive watch would be cheaper, but cannot leave out `node_modules`.
"""

import resource
import tempfile
import threading
import time
from pathlib import Path

from watchdog.events import FileSystemEventHandler
from watchdog.observers import Observer

from agentstated.fs.inotify import Watches
from agentstated.fs.local import LocalFilesystem

FOLDERS = 2_000


def measure(name, add):
    threads, began = threading.active_count(), time.process_time()
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for number in range(FOLDERS):
        add(f"/{number}")
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory) / 1024
    more = threading.active_count() - threads
    print(f"{name}: {time.process_time() - began:.2f} s of CPU, {grown:.0f} MiB, {more} threads")


def main():
    with tempfile.TemporaryDirectory() as top, LocalFilesystem.of_folder(top) as fs:
        for number in range(FOLDERS):
            Path(top, str(number)).mkdir()
        watches = Watches(fs.handles, lambda: None)
        measure("the backend", watches.add)
        watches.close()
        observer = Observer()
        observer.start()
        measure("Observer", lambda folder: observer.schedule(FileSystemEventHandler(), top + folder))
        observer.stop()


if __name__ == "__main__":
    main()
