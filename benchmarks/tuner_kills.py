"""Kill a tuner or one of its workers at random moments, and see that nothing is lost or left.

python benchmarks/tuner_kills.py [--kills 50]
"""

import argparse
import contextlib
import os
import random
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMAND = sys.executable, "-m", "tilewright", "tune", "--trials=9999", "matmul", "96x256:256x192"


def processes() -> dict[int, tuple[int, int]]:
    """The parent and the group of each living process."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, parent, group, *_ = path.read_text().rpartition(") ")[2].split()
            if state != "Z":
                found[int(path.parent.name)] = int(parent), int(group)
    return found


def stored(db: Path) -> set[tuple[str, str]]:
    with contextlib.closing(sqlite3.connect(db, timeout=60)) as connection:
        if connection.execute("PRAGMA integrity_check").fetchall() != [("ok",)]:
            sys.exit("the database is damaged")
        if not connection.execute("SELECT * FROM sqlite_master").fetchall():
            return set()
        return set(connection.execute("SELECT config, status FROM trials"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, tuner, tuners = random.Random(options.seed), None, 0
    lost = left = stopped = 0
    with tempfile.TemporaryDirectory() as folder:
        db = Path(folder, "tuning.db")
        for _ in range(options.kills):
            tuner = tuner or subprocess.Popen([*COMMAND, "--db", db], stderr=subprocess.DEVNULL)
            time.sleep(rng.uniform(0, 5))
            stopped += tuner.poll() is not None
            before = stored(db)
            workers = [pid for pid, (parent, _) in processes().items() if parent == tuner.pid]
            if workers and rng.random() < 0.5:
                os.kill(rng.choice(workers), signal.SIGKILL)
            else:
                tuner.kill()
                tuner.wait()
                tuner, tuners = None, tuners + 1
                time.sleep(0.5)
                left += sum(group in workers for _, group in processes().values())
            lost += len(before - stored(db))
        if tuner:
            tuner.kill()
            tuner.wait()
        blamed = sum(status != "ok" for _, status in stored(db))
        print(
            f"{tuners} tuners and {options.kills - tuners} workers killed; {len(stored(db))} trials"
        )
    print(
        f"trials lost {lost}, blamed {blamed}; processes left {left}; tuners that gave up {stopped}"
    )
    sys.exit(bool(lost or blamed or left or stopped))


if __name__ == "__main__":
    main()
