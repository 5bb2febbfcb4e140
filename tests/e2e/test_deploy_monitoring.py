"""Alerts, dashboard and autoscaling metric, evaluated by Prometheus's own promtool."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import warpline
import yaml
from deploy_manifests import K8S, require, run

POD = 'job="warpline",namespace="warpline",pod="a"'


def load(path):
    return yaml.safe_load((K8S / "components" / path).read_text())


RULES = load("monitoring/alerts.yaml")["spec"]
ALERTS = RULES["groups"][0]["rules"]
(ADAPTER,) = load("autoscaling/adapter-values.yaml")["rules"]["custom"]
QUEUE_TIME = (
    ADAPTER["metricsQuery"].replace("<<.GroupBy>>", "pod").replace("<<.LabelMatchers>>", POD)
)


@pytest.fixture(autouse=True)
def promtool():
    require("promtool")


def dashboard_queries():
    dashboard = json.loads((K8S / "components/monitoring/warpline-dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    for variable in dashboard["templating"]["list"]:
        queries += re.findall(r"label_values\((.*), \w+\)", variable["query"])
    values = {"namespace": "warpline", "pod": "a", "__rate_interval": "2m"}
    return [re.sub(r"\$(\w+)", lambda match: values[match[1]], query) for query in queries]


def expect(folder, series, results):
    """Given each series' values a minute apart, each query has one result at the second minute."""
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {"expr": query, "eval_time": "2m", "exp_samples": [{"labels": "{}", "value": value}]}
            for query, value in results.items()
        ],
    }
    (folder / "test.yaml").write_text(yaml.safe_dump({"tests": [test]}))
    run("promtool", "test", "rules", folder / "test.yaml")


def test_every_alert_fires_when_it_should_and_not_before(tmp_path):
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(RULES))
    run("promtool", "check", "rules", tmp_path / "rules.yaml")
    cases = Path(shutil.copy(Path(__file__).with_name("deploy_alerts.yaml"), tmp_path))
    run("promtool", "test", "rules", cases)
    tested = set(re.findall(r'alertname="(\w+)"', cases.read_text()))
    assert tested == {rule["alert"] for rule in ALERTS}


def test_every_query_finds_its_series_in_a_live_server(start_server, tmp_path):
    server = start_server()
    series = {f"up{{{POD}}}": "1 1 1"}
    with warpline.Client(server.target) as client:
        for _ in range(3):
            client.sample(np.float32([[0, 1]]))
            with pytest.raises(warpline.InvalidArgumentError):
                client.sample(np.float32([[0, 0]]))
            page = server.get("/metrics")[1]
            for name, labels, value in re.findall(r"(?m)^(\w+)(?:\{(.*)\})? (\S+)$", page):
                key = f"{name}{{{POD},{labels}}}"
                series[key] = f"{series.get(key, '')} {value}".strip()
    run("promtool", "check", "metrics", input=page)

    panels = [*dashboard_queries(), QUEUE_TIME, ADAPTER["seriesQuery"]]
    # An alert has no result on a healthy server, so each selector in it is looked up, and each
    # alternative in a pattern.
    text = " ".join([*panels, *(rule["expr"] for rule in ALERTS)])
    selectors = re.findall(r"\b(?:up|warpline_\w+)\b(?:\{.*?\})?", text)
    for name, label, choices in re.findall(r'(\w+)\{(\w+)=~"(.*?)"', text):
        selectors += [f'{name}{{{label}="{choice}"}}' for choice in choices.split("|")]
    assert len(selectors) > len(panels) + len(ALERTS)
    expect(tmp_path, series, {f"count({query}) > bool 0": 1 for query in panels + selectors})


@pytest.mark.parametrize(
    ("requests", "seconds", "microseconds"), [("0+6000x2", "0+1.5x2", 250), ("7 7 7", "1 1 1", 0)]
)
def test_the_autoscaler_sees_mean_queue_time(tmp_path, requests, seconds, microseconds):
    (metric,) = load("autoscaling/autoscaler.yaml")["spec"]["metrics"]
    assert metric["pods"]["metric"]["name"] == ADAPTER["name"]["as"]
    series = {
        f'warpline_stage_seconds_count{{{POD},stage="queue"}}': requests,
        f'warpline_stage_seconds_sum{{{POD},stage="queue"}}': seconds,
        f'warpline_stage_seconds_sum{{{POD},stage="kernel"}}': "0+50x2",
    }
    expect(tmp_path, series, {f"round(sum({QUEUE_TIME}))": microseconds})
