"""The commands that read a run: lineage and show, and the summary that ends training."""

import os
import textwrap
from pathlib import Path

from rich.table import Table

from streamrl.cli.terminal import console, number, one_line, print_json, say
from streamrl.config_files import URL_VARIABLES
from streamrl.errors import FatalError
from streamrl.messages import Stage
from streamrl.run_folder import RunFolder
from streamrl.store import reports
from streamrl.store.database import Store, Transaction, open_database
from streamrl.tutoring import Outcome

SAMPLES_SHOWN = 2


def open_store(folder: RunFolder) -> Store:
    identity = folder.read_identity()
    if not identity:
        raise FatalError(f"{folder.path} is not a run's folder: it has no run.json")
    if not identity.store_url and not folder.database.exists():
        raise FatalError(f"the run's store, {folder.database}, is missing; restore it")
    # The folder never holds a password, so a URL from the environment goes first.
    url = identity.store_url and (os.environ.get(URL_VARIABLES["store.url"]) or identity.store_url)
    return Store(open_database(url, folder.database), identity.run_id)


def show(path: Path, prompt_id: str, step: int | None, as_json: bool) -> None:
    with open_store(RunFolder(path)).transaction() as tx:
        group = reports.group(tx, prompt_id, step)
    if not group:
        raise FatalError(f"the run has no group for {prompt_id}" + (" yet" if step is None else f" at step {step}"))
    if as_json:
        print_json(group)
        return
    say(f"{prompt_id}: step {group['step']}, revision {group['revision']}, version {group['policy_version']}", "bold")
    say(group["prompt_text"], "cyan")
    if group["stage"] == Stage.DROPPED:
        say(f"Dropped: {group['reason']}")
    for response in group["responses"]:
        cut = ", truncated" if response["truncated"] else ""
        say(f"\nResponse {response['response']}: reward {number(response['reward'])}{cut}", "bold")
        say(textwrap.indent(response["answer"], "  | ", lambda _: True))
        for verdict in response["verdicts"]:
            note = verdict["failure"] or verdict["reason"]
            line = f"  {number(verdict['score'], '.0f'):>4} x {verdict['weight']:<4g} {one_line(verdict['criterion'])}"
            say(line + (f" ({one_line(note, 400)})" if note else ""))


def lineage(path: Path, prompt_id: str | None, limit: int, as_json: bool) -> None:
    with open_store(RunFolder(path)).transaction() as tx:
        rows = reports.lineage(tx, prompt_id) if prompt_id else reports.deepest_prompts(tx, limit)
    if prompt_id and not rows:
        raise FatalError(f"the run has no revision of a prompt {prompt_id}; `streamrl lineage {path}` lists prompts")
    if as_json:
        print_json(rows)
    elif prompt_id:
        _print_lineage(rows)
    else:
        table = Table("prompt", "revision", "reward", "latest text", box=None)
        table.columns[0].no_wrap = True
        for row in rows:
            table.add_row(
                row["prompt_id"], str(row["revision"]), number(row["reward_mean"]), one_line(row["prompt_text"])
            )
        console.print(table)


def summary(store: Store, folder: RunFolder) -> None:
    with store.transaction() as tx:
        say(f"\nFinished: {ledger_line(reports.ledger(tx))}", "bold")
        for row in reports.rounds(tx)[-3:]:
            say(f"Tutor {round_line(row)}")
        if evaluations := reports.heldout(tx):
            _print_heldout(tx, evaluations[0], evaluations[-1])
        for deepest in reports.deepest_prompts(tx, 1):
            say()
            _print_lineage(reports.lineage(tx, deepest["prompt_id"]))
    say(f"\nNext: streamrl status {folder.path}; streamrl lineage RUN; streamrl export model RUN OUT")


def _print_heldout(tx: Transaction, before: reports.Row, after: reports.Row) -> None:
    say(f"\nHeld-out reward: {number(before['reward_mean'])} before, {number(after['reward_mean'])} after", "bold")
    for step in reports.reward_changes(tx):
        say(f"  an upgrade changed the reward after step {step}; to compare on one scale, use streamrl eval heldout")
    ends = {"before": before, "after": after}
    for label, row in ends.items():
        if row["scored"] < row["prompts"]:
            say(f"  only part was scored {label}: {heldout_line(row)}")
    for position in range(SAMPLES_SHOWN):
        for label, row in ends.items():
            if sample := reports.heldout_sample(tx, row["version"], position):
                if label == "before":
                    say(f"  {one_line(sample['prompt_text'])}", "cyan")
                cut = ", cut off" if sample["truncated"] else ""
                say(f"    {label} (reward {number(sample['reward'], '.0f')}{cut}): {one_line(sample['answer'], 400)}")


def _print_lineage(revisions: list[reports.Row]) -> None:
    say(f"Lineage of {revisions[0]['prompt_id']}", "bold")
    earlier: list[reports.Row] = []
    for row in revisions:
        origin = f"{row['edit']} for step {row['step']}" if row["revision"] else "the seed"
        rewards = (
            f"reward {number(row['reward_mean'])}, std {number(row['reward_std'])}, groups trained: {row['visits']}"
        )
        say(f"  revision {row['revision']}, {origin} ({rewards})")
        say(f"    {one_line(row['constraint_text'] or row['prompt_text'], 1000)}", "cyan")
        notes = row | (row["examination"] or {})
        labels = {"response_a": "pair, A", "response_b": "pair, B", "reasoning": "tutor", "reason": "reason"}
        for field, label in labels.items():
            if notes.get(field):
                say(f"    {label}: {one_line(notes[field], 400)}")
        for criterion in row["rubric"]:
            if criterion not in earlier:
                checked = " (checked)" if criterion.get("check") else ""
                say(f"    {criterion['weight']:>5g}  {one_line(criterion['criterion'])}{checked}")
        earlier = row["rubric"]


def ledger_line(ledger: reports.Ledger) -> str:
    return (
        f"{ledger.trained} of {ledger.planned} groups trained, {ledger.dropped} dropped, {ledger.in_flight} in flight; "
        + ("the ledger balances" if ledger.balanced else "THE LEDGER DOES NOT BALANCE")
    )


def round_line(row: reports.Row) -> str:
    outcomes = ", ".join(f"{row[outcome]} {outcome}" for outcome in Outcome)
    return f"round {row['round']}: {outcomes}"


def heldout_line(row: reports.Row) -> str:
    return f"{number(row['reward_mean'])} at version {row['version']}, over {row['scored']} of {row['prompts']} prompts"
