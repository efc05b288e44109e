"""The speed of an exact query on a large database, and the quality of `nearest` answers.

    python benchmarks/tuner_query.py speed [--tasks 1000]
    python benchmarks/tuner_query.py nearest KNOWN.db UNSEEN.db

`speed` fills a database with a thousand made-up trials for each task. `nearest` asks KNOWN about
each problem that only UNSEEN has, and times the answer beside the config that UNSEEN found.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path
from statistics import median, quantiles

from tuner_common import retime

from tilewright import deploy
from tilewright.deploy.database.records import Records, Task, Trial
from tilewright.deploy.database.writing import Database
from tilewright.problems import parse
from tilewright.runtime.config import Config
from tilewright.schedules.registry import spaces_for
from tilewright.targets import host
from tilewright.tuner.measure.measurer import Measurer, Setup
from tilewright.tuner.report import units


def speed(options: argparse.Namespace) -> None:
    machine, rng = host.resolve(), random.Random(0)
    texts = [f"matmul {rows}x768:768x3072" for rows in range(64, 64 + options.tasks)]
    with tempfile.TemporaryDirectory() as folder:
        db = Path(folder, "large.db")
        with Database(db) as database, database.transaction():
            for problem in map(parse, texts):
                space = spaces_for(problem, machine)[0]
                best = space.sample(rng)
                others = (Config({**best, "m_block": -n}) for n in range(1, 1000))
                trials = [Trial(c, space.version, seconds=2, speedup=rng.random()) for c in others]
                trials.append(Trial(best, space.version, seconds=1, speedup=2))
                database.add(Task(problem.key, machine), trials)
        print(f"{1000 * options.tasks:,} trials in {units.size(db.stat().st_size)}")
        for kind, asked in (
            ("exact", rng.choices(texts, k=500)),
            ("nearest", ["matmul 9x99:99x9"] * 5),
        ):
            times = []
            for text in asked:
                start = time.perf_counter()
                match = deploy.query(db, text)
                times.append(time.perf_counter() - start)
                assert match.kind == kind
            slow = units.duration(quantiles(times, n=20, method="inclusive")[-1])
            print(f"{kind}, from text: median {units.duration(median(times))}, 95% under {slow}")


def nearest(options: argparse.Namespace) -> None:
    with Records(options.unseen) as records:
        keys = dict.fromkeys(task.problem for task in records.tasks().values())
    shares, defaults = [], []
    with Measurer(Setup()) as measurer:
        for key in keys:
            tuned, near = deploy.query(options.unseen, key), deploy.query(options.known, key)
            if (tuned.kind, near.kind) == ("exact", "nearest"):
                speedups = retime(measurer, parse(key), [tuned.config, near.config])
                shares.append(speedups[near.config] / speedups[tuned.config])
                defaults.append(1 / speedups[tuned.config])
                print(f"nearest {shares[-1]:.2f}, default {defaults[-1]:.2f} of tuned speed: {key}")
    print(
        f"medians over {len(shares)}: nearest {median(shares):.3f}, default {median(defaults):.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("speed").add_argument("--tasks", type=int, default=1000)
    quality = commands.add_parser("nearest")
    quality.add_argument("known")
    quality.add_argument("unseen")
    options = parser.parse_args()
    print(units.machine_name(host.resolve()))
    {"speed": speed, "nearest": nearest}[options.command](options)


if __name__ == "__main__":
    main()
