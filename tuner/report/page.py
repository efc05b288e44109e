"""One HTML page about a database, with no script and nothing to fetch."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from statistics import geometric_mean, median
from string import Template

from tilewright.deploy.database.records import Records, Roof, Trial
from tilewright.deploy.database.upkeep import Summary, summaries
from tilewright.problems import Problem, ranges
from tilewright.tuner.measure import roofline
from tilewright.tuner.report import analysis, units
from tilewright.tuner.report.charts import Chart, ChartAxis

_MOST_DOTS = 2000
_MOST_KNOBS = 10
_LABEL_ROOM = 20
_PEAKS_APART = 1.6


@dataclass(frozen=True)
class _Tuned:
    """A task that has a winner. `trials` are those of the winner's day: current, or all stale."""

    problem: Problem
    roof: Roof
    trials: list[Trial]
    best: Trial
    seconds: float
    speedup: float
    stale: str


def page(records: Records) -> str:
    groups: dict[str, list[Summary]] = defaultdict(list)
    for each in summaries(records):
        groups[f"{units.machine_name(each.task.machine)}, cache {each.task.objective}"].append(each)
    sections = [_section(records, title, group) for title, group in groups.items()]
    template = Template(Path(__file__).with_name("report.html.in").read_text())
    body = "\n".join(sections) or "<p>The database has no trials.</p>"
    return template.substitute(name=escape(records.path.name), sections=body)


def _range_line(key: str, best: Trial, stale: str) -> str:
    parts = units.counted(sum(name.endswith(".at") for name in best.config), "part")
    mean = f"{units.duration(best.seconds)} on average, a speed-up of {units.ratio(best.speedup)}"
    return f"<p>{escape(key)}: {parts}, {mean}{f' (stale: {escape(stale)})' * bool(stale)}.</p>"


def _section(records: Records, title: str, group: list[Summary]) -> str:
    tuned, lost = [], []
    for each in group:
        best, problem = each.best, each.task.parsed
        if best and problem and ranges.is_whole(problem):
            lost.append(_range_line(each.task.problem, best, each.why))
        elif best and each.task.is_network:
            gain = f"{units.duration(best.seconds)}, a speed-up of {units.ratio(best.speedup)}"
            lost.append(f"<p>{escape(each.task.problem)}, as a whole: {gain}.</p>")
        elif best and best.seconds and best.speedup and problem:
            trials, roof = each.current or each.trials, records.roof(each.number)
            tuned.append(_Tuned(problem, roof, trials, best, best.seconds, best.speedup, each.why))
        else:
            why = "this release cannot read the problem" if best else "no trial worked"
            lost.append(f"<p>{escape(each.task.problem)}: {why}.</p>")
    trials = [trial for each in group for trial in each.trials]
    counts = f"{units.counted(len(group), 'problem')} and {units.counted(len(trials), 'trial')}"
    summary = f"{counts}, of which {sum(not trial.ok for trial in trials)} failed."
    if not tuned:
        return f"<h2>{escape(title)}</h2><p>{summary}</p>{''.join(lost)}"
    mean = units.ratio(geometric_mean(each.speedup for each in tuned))
    figures = "\n".join(draw(tuned) for draw in (_roofline, _convergence, _prediction, _knobs))
    return (
        f"<h2>{escape(title)}</h2>\n<p>{summary} Tuning gains {mean} at the geometric mean.</p>\n"
        f'<div class="figures">{figures}</div>\n{_speedups(tuned)}{"".join(lost)}'
    )


def _figure(title: str, caption: str, content: str) -> str:
    return f"<figure><h3>{title}</h3><figcaption>{caption}</figcaption>{content}</figure>"


def _row(first: str, cells: Iterable[object], bar: float) -> str:
    """`first` is HTML, and `bar` a length from 0 to 1."""
    rest = "".join(f"<td>{escape(str(cell))}</td>" for cell in cells)
    return (
        f'<tr><td>{first}</td>{rest}<td class="bar"><div style="width:{bar:.1%}"></div></td></tr>'
    )


def _speedups(tuned: Sequence[_Tuned]) -> str:
    most, rows = max(0.01, *(each.speedup - 1 for each in tuned)), []
    for each in sorted(tuned, key=lambda each: -each.speedup):
        notes = [
            f"{each.best.instructions}: {each.best.config}",
            each.stale and f"stale: {each.stale}",
        ]
        first = escape(each.problem.key) + "".join(
            f"<small>{escape(n)}</small>" for n in notes if n
        )
        cells = (
            len(each.trials),
            units.duration(each.seconds * each.speedup),
            units.duration(each.seconds),
            units.share(*roofline.share(each.problem, each.roof, each.seconds) or (None, "")),
            units.ratio(each.speedup),
        )
        rows.append(_row(first, cells, max(0, each.speedup - 1) / most))
    names = ("problem", "trials", "default", "best", "share", "speed-up", "gain")
    header = "".join(f"<th>{name}</th>" for name in names)
    table = f"<table><tr>{header}</tr>\n" + "\n".join(rows) + "</table>"
    return f'<h3>Speed-up per problem</h3><div class="scroll">{table}</div>'


def _roofline(tuned: Sequence[_Tuned]) -> str:
    placed = [
        (each, work / roofline.footprint(each.problem), work / each.seconds / 1e9)
        for each in tuned
        if (work := ranges.sampled(each.problem).operations)
    ]
    if not placed:
        return _figure("Roofline", "No problem has a contraction.", "")
    peaks = _peaks(each for each, *_ in placed)
    speeds = [speed / by for each, _, speed in placed for by in (1, each.speedup)]
    intensities = [intensity for _, intensity, _ in placed]
    x = ChartAxis("operations a byte", [*intensities, _LABEL_ROOM * max(intensities)], log=True)
    chart = Chart(x, ChartAxis("Gop/s", [*speeds, *(1.3 * peak for peak in peaks)], log=True))
    bandwidth = max(each.roof.bandwidth for each, *_ in placed) / 1e9
    for peak, instructions in peaks.items() if bandwidth else ():
        ridge = min(max(peak / bandwidth, x.low), x.high)
        start = min(max(chart.y.low / bandwidth, x.low), ridge)
        corners = [
            (at, min(max(at * bandwidth, chart.y.low), peak)) for at in (start, ridge, x.high)
        ]
        chart.line(corners, "roof")
        chart.label(corners[-1], f"{instructions} {units.rate(peak * 1e9)}")
    for each, intensity, speed in placed:
        chart.dot((intensity, speed / each.speedup), "default", f"{each.problem.key} (default)")
        chart.dot((intensity, speed), "best", f"{each.problem.key}: {units.rate(speed * 1e9)}")
    caption = "Tuned (filled) and default (hollow) kernels under the measured peaks"
    slope = (
        f"The slope is {units.rate(bandwidth * 1e9, 'B')}, for the data that is nearest the core."
    )
    return _figure("Roofline", f"{caption}. {slope if bandwidth else ''}", chart.svg())


def _peaks(tuned: Iterable[_Tuned]) -> dict[float, str]:
    """Gop/s, and the instruction; of peaks whose labels would overlap, only the highest."""
    peaks: dict[float, str] = {}
    for each in sorted(tuned, key=lambda each: -each.roof.peak):
        if 0 < (peak := each.roof.peak / 1e9) < min(peaks, default=math.inf) / _PEAKS_APART:
            peaks[peak] = each.best.instructions
    return peaks


def _convergence(tuned: Sequence[_Tuned]) -> str:
    curves = [analysis.convergence(each.trials) for each in tuned]
    length = max(map(len, curves))
    y = ChartAxis("best speed-up", [1, *(curve[-1] for curve in curves)])
    chart = Chart(ChartAxis("trials", [0, max(length, 5)]), y)
    for each, curve in zip(tuned, curves, strict=True):
        chart.line(list(enumerate(curve, 1)), "thin", each.problem.key)
    mean = [
        geometric_mean(curve[min(i, len(curve) - 1)] for curve in curves) for i in range(length)
    ]
    chart.line(list(enumerate(mean, 1)), "bold", "geometric mean")
    return _figure("Convergence", "Each problem, and their geometric mean (bold).", chart.svg())


def _prediction(tuned: Sequence[_Tuned]) -> str:
    title, points, correlations = "Predicted against measured", [], []
    for each in tuned:
        pairs = [
            (t.predicted, t.speedup) for t in each.trials if t.predicted is not None and t.speedup
        ]
        points += pairs
        correlation = analysis.rank_correlation([x for x, _ in pairs], [y for _, y in pairs])
        correlations += [] if correlation is None else [correlation]
    if not points:
        return _figure(title, "No trial was chosen by the model yet.", "")
    x = ChartAxis("logarithm of the expected speed-up", [x for x, _ in points])
    chart = Chart(x, ChartAxis("measured speed-up", [y for _, y in points]))
    for point in points[:: 1 + len(points) // _MOST_DOTS]:
        chart.dot(point, "faint")
    caption = "Each dot is a trial, with what the model expected before it."
    if correlations:
        caption += f" The median rank correlation within a problem is {median(correlations):.2f}."
    return _figure(title, caption, chart.svg())


def _knobs(tuned: Sequence[_Tuned]) -> str:
    title = "Which knobs mattered"
    shares = analysis.knob_importance(each.trials for each in tuned)[:_MOST_KNOBS]
    if not shares:
        return _figure(title, "There are too few trials to tell.", "")
    rows = (_row(escape(knob), [f"{share:.0%}"], share / shares[0][1]) for knob, share in shares)
    caption = "Each knob's share of the differences in speed among the configs that were tried."
    return _figure(title, caption, f"<table>{''.join(rows)}</table>")
