"""`db` and `report`."""

from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

from support.records import add_trials, all_trials
from tilewright.deploy.database.writing import Database
from tilewright.targets import host
from tilewright.tuner.report.analysis import knob_importance, rank_correlation

A, B = "matmul --dt=f32 96x256:256x192", "matmul --dt=bf16 128x64:64x512"


def test_merging_is_idempotent_and_commutes(run):
    add_trials("a.db", A, 4)
    add_trials("b.db", A, 6)
    add_trials("b.db", B, 3)
    assert run("db merge --db ab.db a.db b.db").stdout == "a.db: 4 new trials\nb.db: 5 new trials\n"
    assert run("db merge --db ab.db b.db a.db ab.db").stdout.count(": 0 new") == 3
    run("db merge --db ba.db b.db a.db")
    assert run("db export --db ab.db").stdout == run("db export --db ba.db").stdout


def test_diff_shows_changed_and_new_winners(run):
    old, new = add_trials("a.db", A, 4)[-1], add_trials("b.db", A, 6)[-1]
    add_trials("b.db", B)
    changed, added = run("db diff --json a.db b.db")
    assert (changed["old"]["config"], changed["new"]["config"]) == (old.config, new.config)
    assert (added["problem"], added["old"]) == (B, None)
    assert run("db diff a.db b.db").stdout.count("\n+") == 2
    assert run("db diff b.db b.db").stdout == ""


def test_export_and_import_and_a_truncated_file(run):
    trials = add_trials("tuning.db", A)
    run("db export -o log.jsonl")
    run("db import --db copy.db log.jsonl")
    assert all_trials("copy.db") == trials
    Path("cut.jsonl").write_text(Path("log.jsonl").read_text()[:-20])
    assert "warning: skipped cut.jsonl:6" in run("db import --db cut.db cut.jsonl").stderr
    assert all_trials("cut.db") == trials[:-1]
    for command in ("db export", "report"):
        assert "the database itself" in run(f"{command} -o tuning.db", status=2).stderr
    assert all_trials("tuning.db") == trials


def test_list_and_prune(run):
    trials = add_trials("tuning.db", A, 8)
    add_trials("tuning.db", B, 3, compiler="tvm 0.1")
    add_trials("tuning.db", A, 2, replace(host.resolve(), model="retired"))
    assert [(row["trials"], row["stale"]) for row in run("db list --json")] == [
        (8, 0),
        (3, 3),
        (2, 0),
    ]
    assert "(stale: built by tvm 0.1" in run("db list").stdout
    assert run("db prune --stale --dry-run").stdout == "would remove 3 trials\n"
    assert "say what" in run("db prune", status=2).stderr
    assert "retired" in run("db prune --machine tired", status=2).stderr
    assert len(all_trials("tuning.db")) == 13
    assert run("db prune --stale --machine retired --keep 2").stdout == "removed 11 trials\n"
    assert all_trials("tuning.db") == [trials[0], trials[-1]]
    assert len(run("db list --json")) == 1


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text, self.links = [], "", []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_stands_alone_and_keeps_names_as_text(run):
    name = "<script>alert('$name')</script> & Co"
    for text in (A, B, "eltwise 64x64"):
        add_trials("tuning.db", text, 12, replace(host.resolve(), model=name))
    run("report")
    page = Page(Path("report.html").read_text())
    assert page.tags.count("svg") == 3 and "script" not in page.tags and page.links == ["data:,"]
    for part in (name, A, "2.10x", "Roofline", "Convergence", "is 1.00", "Which knobs"):
        assert part in page.text


def test_a_report_of_little_or_nothing(run):
    Database("tuning.db").close()
    run("report")
    assert "no trials" in Path("report.html").read_text()
    add_trials("tuning.db", A, 1)
    run("report")
    assert "too few trials" in Path("report.html").read_text()


def test_the_knob_that_decides_the_speed_comes_first(run):
    trials = [replace(t, speedup=1 + t.config.unroll) for t in add_trials("tuning.db", A, 40)]
    assert knob_importance([trials])[0][0] == "unroll"
    assert rank_correlation([1, 2, 3, 9], [8, 4, 2, 1]) == -1
