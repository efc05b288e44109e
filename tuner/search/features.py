"""A config as numbers for the cost model.

The physical quantities come from the config's space. Trees cannot subtract, so each is given both
as it is and against the default config's, which is what a trial's speedup is measured against.
"""

import math
from collections.abc import Sequence

from tilewright.deploy.database.records import Objective
from tilewright.runtime.config import Config
from tilewright.schedules.space import Space
from tilewright.tuner.measure.roofline import footprint

Row = dict[str, float]


class Featurizer:
    """Describes the configs of one problem's spaces."""

    def __init__(self, spaces: Sequence[Space], objective: Objective, default: Config) -> None:
        self._spaces = {space.name: space for space in spaces}
        self._usual = self._own(default)
        self._rows: dict[Config, Row] = {}
        problem, machine = spaces[0].problem, spaces[0].machine
        size = footprint(problem)
        self._context: Row = {
            "operations a thread": problem.operations / machine.threads,
            "operations a byte": problem.operations / max(size, 1),
            "footprint over L2": size / machine.threads / machine.l2,
            "footprint over L3": size / machine.l3,
            "operand bits": min((spec.type.bits for spec in problem.inputs.values()), default=0),
            "post-ops": len(problem.attributes.post_ops),
            "machine threads": machine.threads,
            "vector bits": machine.target.vector_bits,
            "cold cache": objective.cold_cache,
            "instances": objective.instances,
        }

    def __call__(self, config: Config) -> Row:
        if config not in self._rows:
            own, usual = self._own(config), self._usual
            changes = {
                f"change of {name}": math.asinh(8 * value) - math.asinh(8 * usual.get(name, 0))
                for name, value in own.items()
            }
            knobs = sum(own[name] != usual.get(name) for name in own if name.startswith("knob "))
            self._rows[config] = self._context | own | changes | {"knobs changed": knobs}
        return self._rows[config]

    def forget(self) -> None:
        self._rows.clear()

    def _own(self, config: Config) -> Row:
        row = dict(self._spaces[str(config["schedule"])].features(config))
        for name, value in config.items():
            row |= (
                {f"knob {name}": value} if isinstance(value, int) else {f"knob {name}={value}": 1}
            )
        return row
