"""A study's table and plots. Intervals are 95% t intervals over seeds, and differences are paired by seed."""

import math
from statistics import fmean, stdev

import matplotlib
from matplotlib.figure import Figure

T_QUANTILES = {3: 4.303, 5: 2.776}


def interval(values):
    return fmean(values), T_QUANTILES[len(values)] * stdev(values) / math.sqrt(len(values))


def scores(runs, point=-1, measure="all_met"):
    return [run["scores"][point][measure] for run in runs]


def _shown(values, sign=""):
    mean, width = interval(values)
    return f"{mean:{sign}.1f} ± {width:.1f}"


def _less(values, others):
    return _shown([a - b for a, b in zip(values, others, strict=True)], "+")


def table(start, results):
    baseline, tutor = scores(results["none"]), scores(results["pairwise"])
    lines = [f"Untrained: {start['all_met']:.1f} all met, {start['met']:.1f} of constraints met", ""]
    lines += [
        "| Arm | Final | Less `none` | Less `pairwise` | At half the budget, less `none`'s final | Constraints met |"
    ]
    lines += ["|---|---|---|---|---|---|"]
    notes = [""]
    for arm, runs in results.items():
        final, half = scores(runs), scores(runs, len(runs[0]["scores"]) // 2 - 1)
        cells = _shown(final), _less(final, baseline), _less(final, tutor), _less(half, baseline)
        lines.append(f"| {arm} | {' | '.join(cells)} | {_shown(scores(runs, measure='met'))} |")
        note = f"{arm}: {max(run['rollouts'] for run in runs)} rollouts, lag {fmean(run['lag'] for run in runs):.2f}"
        note += (
            f", {fmean(run['constraint_depth'][-1] for run in runs):.1f} constraints appended to a prompt by the end"
        )
        for changed, name in enumerate(("left alone", "given a constraint")):
            if stds := [std for run in runs for edited, std in run["after_mastery"] if edited == changed]:
                note += f"; {len(stds)} mastered and {name}: next std {fmean(stds):.1f}"
                note += f", {stds.count(0) / len(stds):.0%} flat"
        notes.append(note)
    return "\n".join(lines + notes)


def plot(task, start, results):
    matplotlib.rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    heldout, flat = figure.subplots(1, 2)
    for arm, runs in results.items():
        style = {"label": arm, "linewidth": 2.2 if arm in ("none", "pairwise") else 1}
        means, widths = zip(
            (start["all_met"], 0), *(interval(scores(runs, n)) for n in range(task.points)), strict=True
        )
        heldout.errorbar(
            [task.budget * n / task.points for n in range(task.points + 1)], means, widths, capsize=2, **style
        )
        steps = [fmean(each) for each in zip(*(run["flat_fraction"] for run in runs), strict=True)]
        epoch = len(task.openings) // task.settings["train.batch_prompts"]
        ends = range(epoch, len(steps) + 1, epoch)
        shares = [100 * fmean(steps[end - epoch : end]) for end in ends]
        flat.plot([task.budget * end / len(steps) for end in ends], shares, **style)
    for axes, title in (
        (heldout, "Held-out answers that meet every constraint, %"),
        (flat, "Groups with no variance, %"),
    ):
        axes.set(title=title, xlabel="rollouts, the tutor's included")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*flat.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure
