"""`streamrl report`: one HTML page that needs no network."""

import base64
import io
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from jinja2 import Environment, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from streamrl.cli.reporting import heldout_line, ledger_line, open_store
from streamrl.cli.terminal import say
from streamrl.errors import FatalError
from streamrl.run_folder import RunFolder
from streamrl.store import analyses, reports
from streamrl.store.reports import Row

LONGEST_TEXT = 1500
CURVES = {
    "Reward": {"reward_mean": "all criteria", "base_reward": "the seed's", "constraint_reward": "appended"},
    "Reward variance within groups": {"reward_variance": ""},
    "Shares": {
        "flat_fraction": "flat groups",
        "truncated_fraction": "truncated",
        "clip_fraction": "clipped",
        "artefact_fraction": "self-praise or no answer",
    },
    "Constraints on a prompt": {"constraint_depth": ""},
    "KL to the start": {"kl": ""},
    "Entropy": {"entropy": ""},
}


def write_report(path: Path, out: Path) -> None:
    with open_store(RunFolder(path)).transaction() as tx:
        progress, ledger, heldout = reports.progress(tx), reports.ledger(tx), reports.heldout(tx)
        steps, rounds = reports.steps_after(tx, 0), reports.rounds(tx)
        verdicts, depths, lineages = analyses.by_verdict(tx), analyses.by_depth(tx), analyses.lineages(tx, LONGEST_TEXT)

    verdict_names = ["mastered" if row["mastered"] else "not mastered" for row in verdicts]
    tutoring = {
        "Modification rate": partial(_curves, rounds, "round", {"modification_rate": ""}),
        "Earlier reward, by the tutor's verdict": partial(_bars, verdicts, verdict_names),
        "Reward on the seed's criteria, by constraints": partial(
            _bars, depths, [str(row["constraints"]) for row in depths]
        ),
    }
    training = {title: partial(_curves, steps, "step", series) for title, series in CURVES.items()}
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(
        Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    )
    page = template.render(
        progress=progress,
        facts=[ledger_line(ledger), *(f"Held-out reward: {heldout_line(row)}" for row in heldout)],
        sections={
            name: {title: _plot(draw) for title, draw in plots.items()}
            for name, plots in (("Training", training), ("The tutor", tutoring))
        },
        lineages=sorted(lineages.items(), key=lambda item: -len(item[1])),
    )
    try:
        out.write_text(page, encoding="utf-8")
    except OSError as error:
        raise FatalError(f"cannot write {out}: {error.strerror}") from None
    say(f"Wrote {out}")


def _plot(draw: Callable[[Axes], None]) -> str | None:
    figure = Figure(figsize=(4.6, 2.8), layout="constrained")
    axes = figure.subplots()
    draw(axes)
    if not axes.has_data():
        return None
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture := io.BytesIO(), format="svg")
    return base64.b64encode(picture.getvalue()).decode()


def _curves(rows: Sequence[Row], x: str, series: dict[str, str], axes: Axes) -> None:
    for column, label in series.items():
        if points := [(row[x], row[column]) for row in rows if row[column] is not None]:
            axes.plot(*zip(*points, strict=True), label=label, marker="." if len(points) < 50 else "")
    axes.set_xlabel(x)
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if len(axes.lines) > 1:
        axes.legend(frameon=False, fontsize="small")


def _bars(rows: Sequence[Row], names: Sequence[str], axes: Axes) -> None:
    if not rows:
        return
    for offset, column, label in ((-0.2, "mean", "mean"), (0.2, "std", "std within groups")):
        axes.bar([index + offset for index in range(len(rows))], [row[column] for row in rows], 0.4, label=label)
    every = len(rows) // 8 + 1
    labels = [f"{name}\nn = {row['groups']}" for name, row in zip(names, rows, strict=True)]
    axes.set_xticks(range(0, len(rows), every), labels[::every])
    axes.set_ylim(0, 115)
    axes.legend(frameon=False, fontsize="small", ncols=2, loc="upper center")
