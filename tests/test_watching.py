"""Dashboards, alerts, reports and the SQL cookbook."""

import asyncio
import json
import re
import subprocess
import sys
import urllib.parse
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import pytest

from streamrl.cli import report_page, reporting
from streamrl.cli.status_view import show_status
from streamrl.errors import RunFailedError
from streamrl.messages import Role
from streamrl.workers import hosting
from streamrl.workers.run import open_run
from tests.commands import report, started
from tests.conftest import SMOKE_TEMPLATES, heldout_rows, write_rows
from tests.fakes import NO, ScriptedAdvisor, ScriptedEngines, plausible_reply, yes
from tests.pipeline import column, query, run_to_end, until
from tests.servers import free_port, wait_until

ROOT = Path(__file__).parents[1]
HOSTILE = "Also, write </script><img src=x onerror=alert(1)>."


def test_the_alerts():
    subprocess.run(["promtool", "check", "config", ROOT / "ops/prometheus/prometheus.yml"], check=True)
    subprocess.run(["promtool", "test", "rules", ROOT / "tests/alerts_test.yml"], check=True)


@pytest.mark.slow
def test_every_panel_and_alert_finds_data_from_a_real_run(config_file, configure, tmp_path, postgres):
    settings = {"store__url": postgres.new_database(), "train__epochs": 0, "tutor__every": 500}
    settings |= {"judge__guards": True, "run__templates": SMOKE_TEMPLATES}
    run, address = open_run(configure(**settings)), f"127.0.0.1:{free_port()}"
    discovery = {
        "job_name": "streamrl",
        "file_sd_configs": [{"files": [f"{run.folder.metrics}/*.json"], "refresh_interval": "1s"}],
    }
    (tmp_path / "prometheus.yml").write_text(
        json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [discovery]})
    )
    dashboard = json.loads((ROOT / "ops/grafana/dashboards/streamrl.json").read_text())
    assert [panel["title"] for panel in dashboard["panels"][:2]] == ["Modification rate", "Reward variance"]

    def samples(expression):
        filled = expression.replace("$run", run.store.run_id).replace("$__rate_interval", "1m")
        try:
            reply = urllib.request.urlopen(f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': filled})}")
        except OSError:
            return []
        return [each for each in json.load(reply)["data"]["result"] if each["value"][1] != "NaN"]

    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    # Only a server's weights are probed.
    alerted = set(re.findall(r"streamrl_\w+", (ROOT / "ops/prometheus/alerts.yml").read_text()))
    alerted -= {"streamrl_weight_probes_total", "streamrl_planned_steps"}
    prometheus = subprocess.Popen(
        ["prometheus", f"--web.listen-address={address}", "--config.file=prometheus.yml", "--storage.tsdb.path=data"],
        cwd=tmp_path,
        stderr=subprocess.DEVNULL,
    )
    try:
        with started("train", config_file, **settings):
            for expression in (*(target["expr"] for target in targets if "expr" in target), *alerted):
                wait_until(lambda each=expression: samples(each), 60, every=0.5)
            status = report("status", run.folder.path)
    finally:
        prometheus.kill()
        prometheus.wait()
    assert (status["planned_steps"], status["missing_roles"], list(status["workers"][0]["engines"])) == (
        None,
        [],
        ["local"],
    )

    chosen = {}
    variables = [(variable["name"], variable["query"]) for variable in dashboard["templating"]["list"]]
    for name, statement in (*variables, *(("", target["rawSql"]) for target in targets if "rawSql" in target)):
        chosen[name] = column(run, re.sub(r"\$\{(\w+):sqlstring\}", lambda match: f"'{chosen[match[1]]}'", statement))[
            0
        ]
    assert (chosen["run"], chosen[""]) == (run.store.run_id, 0)


@pytest.fixture
async def finished(configure, store_url, tmp_path):
    """A run with constraints, refusals, declined prompts, failed judgments and a dropped group."""

    def reply(question):
        text = question.messages[0].content
        if "<response_a>" in text or "one more instruction" in text:
            return NO if "Prompt 1." in text else yes(HOSTILE) if "Prompt 2." in text else plausible_reply(question)
        return "junk" if "Prompt 3." in text else plausible_reply(question)

    heldout = write_rows(tmp_path / "heldout.jsonl", heldout_rows(1))
    config = configure(store__url=store_url, judge__kind="reasoning", train__epochs=3, data__heldout=heldout)
    return await run_to_end(config, ScriptedEngines(advisor=ScriptedAdvisor(reply)))


def test_every_query_in_the_cookbook_answers(finished):
    statements = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/store.md").read_text(), re.DOTALL)
    assert len(statements) >= 8
    for statement in statements:
        assert query(finished, statement.replace("'sleep'", "'p0'")), statement


def test_lineage_show_and_report(finished, capsys, tmp_path):
    reporting.lineage(finished.folder.path, "p0", 1, as_json=False)
    output = capsys.readouterr().out
    assert (output.count("pair, B"), output.count("tutor: Both are strong.")) == (3, 3)

    reporting.show(finished.folder.path, "p0", None, as_json=True)
    group = json.loads(capsys.readouterr().out)
    for response in group["responses"]:
        weights, scores = zip(*((each["weight"], each["score"]) for each in response["verdicts"]), strict=True)
        assert weights == (100,) * 4
        assert response["reward"] == pytest.approx(sum(w * s for w, s in zip(weights, scores, strict=True)) / 400)
    [parts] = query(
        finished,
        f"SELECT base_reward_mean, constraint_reward_mean, reward_mean FROM jobs WHERE job_key = '{group['job_key']}'",
    )
    assert (parts[0] + 3 * parts[1]) / 4 == pytest.approx(parts[2])
    reporting.show(
        finished.folder.path, "p3", column(finished, "SELECT step FROM jobs WHERE stage = 'dropped'")[0], False
    )
    assert "Dropped: too few responses" in capsys.readouterr().out

    report_page.write_report(finished.folder.path, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert (page.count("data:image/svg+xml"), page.count("</script>"), "<img src=x" in page, "http://" in page) == (
        9,
        1,
        False,
        False,
    )
    assert "onerror" in page


async def test_status_names_a_missing_worker_and_the_watchdog_starves_only_the_blocker(configure, capsys, monkeypatch):
    config, roles, fed = configure(run__stall_seconds=3), [role for role in Role if role is not Role.JUDGE], []
    run = open_run(config)
    monkeypatch.setattr(hosting, "notify", fed.append)
    working = asyncio.create_task(run_to_end(config, roles=roles))
    await until(lambda: column(run, "SELECT 1 FROM jobs WHERE stage = 'judge' AND step = 1"))
    assert show_status(run.folder.path, as_json=False, watch=False) == 3
    assert "MISSING    judge" in capsys.readouterr().out
    with pytest.raises(RunFailedError):
        await working
    assert (show_status(run.folder.path, as_json=False, watch=True), fed.count("WATCHDOG=1") > 5) == (1, True)

    fed.clear()
    with pytest.raises(RunFailedError):
        await hosting._until_ended(open_run(configure(run__stall_seconds=1.2)), [Role.JUDGE])
    assert fed == ["WATCHDOG=1"]


async def test_each_step_reaches_wandb_once(configure, monkeypatch):
    logged = []
    remote = SimpleNamespace(
        summary={}, log=lambda figures, step, commit: logged.append((step, figures)), finish=lambda: None
    )
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=lambda **_: remote))
    await run_to_end(configure(metrics__wandb_project="test"))
    assert [step for step, _ in logged] == [1, 2, 3, 4]
    assert {"reward_variance", "modification_rate"} < logged[-1][1].keys()
