"""`streamrl compare`."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from msgspec.structs import asdict

from streamrl.cli.exams import REWARD, heldout_items
from streamrl.cli.reporting import open_store
from streamrl.cli.tables import print_table
from streamrl.cli.terminal import duration, number, one_line, print_json, say
from streamrl.errors import FatalError
from streamrl.evaluation import results
from streamrl.evaluation.benchmark import Tally, tally
from streamrl.evaluation.benchmarks import BENCHMARKS, heldout
from streamrl.evaluation.comparison import Difference, difference
from streamrl.evaluation.results import Result
from streamrl.run_folder import RunFolder
from streamrl.seeds import digest
from streamrl.store import comparisons, runs, training

Column = tuple[str, str]

IN_TRAINING = ("heldout in training", "reward")
MEAN = "mean"
# A file may change under one name.
HASHED = ("data.path", "data.heldout", "template.judge")


@dataclass
class Model:
    name: str
    results: list[Result]
    scores: dict[Column, list[Tally]]
    config: dict[str, Any] = field(default_factory=dict)
    cost: dict[str, float] = field(default_factory=dict)
    scale: dict[str, Any] = field(default_factory=dict)
    """What the held-out reward that training recorded depends on."""


def compare(names: Sequence[str], as_json: bool) -> None:
    places = [_place(name) for name in dict.fromkeys(names)]
    labels = _labels({folder.path for folder, _ in places})
    models = [_read(labels[folder.path], folder, step) for folder, step in places]
    rows = _rows(models)
    found = dict.fromkeys(column for model in models for column in model.scores)
    order = [*BENCHMARKS]
    columns = sorted(found, key=lambda column: order.index(column[0].split()[0]))
    if all(("heldout", "reward") in model.scores for model in models):
        columns = [column for column in columns if column != IN_TRAINING]
    headings = {" ".join(column): [column] for column in columns}
    # A run's own reward is no benchmark.
    if len(averaged := [column for column in columns if not column[0].startswith("heldout")]) > 1:
        headings[MEAN] = averaged
    baseline = next(iter(rows.values()))
    report: dict[str, Any] = {
        "rows": [_summary(name, row, baseline, headings) for name, row in rows.items()],
        "config_differences": _differences({name: row[0].config for name, row in rows.items() if row[0].config}),
        "warnings": list(_warnings(models)),
    }
    if as_json:
        print_json(report)
    else:
        _print(report, list(headings))


def _place(name: str) -> tuple[RunFolder, int | None]:
    at = None if Path(name).exists() else re.fullmatch(r"(.+)@(\d{1,9})", name)
    return RunFolder(at[1] if at else name), int(at[2]) if at else None


def _labels(paths: set[Path]) -> dict[Path, str]:
    """Each folder's name, or more of its path where another has the same, as every fork's run does."""
    labels = {}
    for path in paths:
        namesakes = [other for other in paths if other.name == path.name]
        labels[path] = str(path.relative_to(os.path.commonpath([other.parent for other in namesakes])))
    return labels


def _read(name: str, folder: RunFolder, step: int | None) -> Model:
    found = results.load_results(folder.path / results.FOLDER)
    if step is None:
        # An evaluation of the starting model does not stand for the run.
        first = 1 if folder.read_identity() else 0
        step = max((each.step for each in found if each.step is not None and each.step >= first), default=None)
    found = [result for result in found if result.step == step]
    scores = {
        (result.name, metric): result.tallies(metric)
        for result in found
        for metric in BENCHMARKS[result.benchmark].headline
    }
    model = Model(name, found, scores)
    if folder.read_identity():
        with open_store(folder).transaction() as tx:
            step = training.version(tx) if step is None else step
            record, rewards = runs.get(tx), comparisons.heldout_rewards(tx, step)
            model.name += "" if step == training.version(tx) else f"@{step}"
            if step:
                model.config = {key: value for key, value in record.config.items() if key != "run.dir"}
                model.config |= {f"{key} (hash)": digest(record.settings[key])[:8] for key in HASHED}
                model.cost = asdict(comparisons.cost(tx, step))
            else:
                model.name = f"untrained {Path(record.config['policy.model']).name}"
        items = heldout_items(folder)
        if tallies := [tally("reward", item, [rewards[item.id]]) for item in items if item.id in rewards]:
            scores[IN_TRAINING] = tallies
            model.scale = {key: record.settings[key] for key in ("judge.model", *REWARD, "template.judge")}
            model.scale["rubrics"] = heldout.rubrics_digest(items)
    if not scores:
        raise FatalError(f"{name} has no results; evaluate it first, as in streamrl eval ifeval --run {folder.path}")
    return model


def _rows(models: Sequence[Model]) -> dict[str, list[Model]]:
    """Runs named NAME-seedN that differ in nothing but their seed, and have come as far, make one row."""

    def traits(model: Model) -> dict[str, Any]:
        return model.config | {"step": model.cost.get("steps")}

    rows: dict[str, list[Model]] = {}
    for model in models:
        name = re.sub(r"-seed\d+(?=@|$)", "", model.name)
        while name in rows and [*_differences({"a": traits(rows[name][0]), "b": traits(model)})] != ["run.seed"]:
            name = model.name if name != model.name and model.name not in rows else name + "'"
        rows.setdefault(name, []).append(model)
    return rows


def _summary(
    name: str, row: list[Model], baseline: list[Model], headings: Mapping[str, list[Column]]
) -> dict[str, Any]:
    def mean(columns: list[Column]) -> float | None:
        cells = [model.scores.get(column) for model in row for column in columns]
        return fmean(results.score(cell) for cell in cells if cell) if all(cells) else None

    ours, theirs = ([model.scores for model in side] for side in (row, baseline))
    return {
        "name": name,
        "seeds": len(row),
        "scores": {heading: mean(columns) for heading, columns in headings.items()},
        "differences": {} if row is baseline else {h: difference(ours, theirs, each) for h, each in headings.items()},
        "cost": {kind: fmean(model.cost[kind] for model in row) for kind in row[0].cost},
    }


def _differences(settings: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    keys = dict.fromkeys(key for values in settings.values() for key in values)
    by_key = {key: {name: values.get(key) for name, values in settings.items()} for key in keys}
    return {key: values for key, values in by_key.items() if len(set(map(repr, values.values()))) > 1}


def _warnings(models: Sequence[Model]) -> Iterable[str]:
    found = [(model, result) for model in models for result in model.results]
    for model, result in found:
        yield from (f"{model.name}, {result.name}: {line}" for line in results.caveats(result)[:1])
    for name in dict.fromkeys(result.name for _, result in found):
        protocols = {str(index): result.protocol for index, (_, result) in enumerate(found) if result.name == name}
        if unlike := _differences(protocols):
            yield f"{name} was not run alike for all rows; they differ in {', '.join(unlike)}"
    if scales := _differences({str(index): each.scale for index, each in enumerate(models) if each.scale}):
        yield f"the runs' own held-out rewards are on different scales; they differ in {', '.join(scales)}"


def _print(report: dict[str, Any], headings: list[str]) -> None:
    rows = {row["name"] + (f" ({row['seeds']} seeds)" if row["seeds"] > 1 else ""): row for row in report["rows"]}
    tops = ["", *("\n".join(heading.rsplit(" ", 1)) for heading in headings)]
    scores = [[name, *(number(each, ".2f") for each in row["scores"].values())] for name, row in rows.items()]
    print_table("Scores", tops, scores)
    gaps = [[name, *map(_gap, row["differences"].values())] for name, row in rows.items() if row["differences"]]
    print_table(f"\nAgainst {next(iter(rows))}, with 95% paired intervals (* leaves out 0)", tops, gaps)
    changed = report["config_differences"]
    settings = [[key, *map(str, values.values())] for key, values in changed.items()]
    print_table("\nConfig differences", ["", *next(iter(changed.values()), ())], settings)
    costs = [[name, *(_amount(*each) for each in row["cost"].items())] for name, row in rows.items() if row["cost"]]
    print_table(
        "\nCost of a run",
        ["", *(kind.replace("_", " ").replace("seconds", "time") for kind in comparisons.Cost.__struct_fields__)],
        costs,
    )
    for warning in report["warnings"]:
        say(one_line(warning, 400), "yellow")


def _gap(gap: Difference | None) -> str:
    if gap is None or gap.margin is None:
        return number(gap.value if gap else None, "+.2f")
    return f"{gap.value:+.2f} ± {gap.margin:.2f}{'*' if abs(gap.value) > gap.margin else ''}"


def _amount(kind: str, value: float) -> str:
    return duration(value) if kind == "seconds" else f"{value:,.0f}"
