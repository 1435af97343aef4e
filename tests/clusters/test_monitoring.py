"""Prometheus, and the files in deploy/."""

import contextlib
import json
import math
import os
import re
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import yaml
from chained import CHAIN, ENV, Chained
from processes import BIN, ROOT, Command, start_ttp
from submitting import poll

DEPLOY = ROOT / "deploy"
RULES = DEPLOY / "prometheus" / "alerts.yml"


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return response.read().decode()


def ask(expression):
    """The values that are numbers."""
    with contextlib.suppress(OSError):
        answer = json.loads(
            fetch(f"http://127.0.0.1:9090/api/v1/query?{urllib.parse.urlencode({'query': expression})}")
        )
        return [value for each in answer["data"]["result"] if math.isfinite(value := float(each["value"][1]))]


def check(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_prometheus_scrapes_a_job_with_faults_and_every_query_of_the_dashboard_has_data(tmp_path):
    config = yaml.safe_load((DEPLOY / "prometheus" / "prometheus.yml").read_text())
    config |= {"global": {"scrape_interval": "500ms", "evaluation_interval": "1s"}, "rule_files": [str(RULES)]}
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    flags = ["--metrics-listen=127.0.0.1:29401", "--failure-budget=2/1h", "--checkpoint-every=1s"]
    job = Chained(tmp_path)
    job.size = 3
    with (
        Command(
            tmp_path,
            "prometheus",
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            "--web.listen-address=127.0.0.1:9090",
        ),
        start_ttp(tmp_path, *flags, CHAIN, ranks=3, env=ENV) as launcher,
    ):
        poll(lambda: ask("ttp_step > 0"), "a scrape")
        job.kill_rank(1)
        job.wait_for_incident(1)
        job.fail(2)
        job.wait_for_incident(2)
        poll(lambda: ask('ALERTS{alertname="TtpFailureBudgetSpent",alertstate="firing"}'), "the alert")
        for cause, strategy in (("process-lost", "replace"), ("state-lost", "retry")):
            poll(lambda: ask(f'ttp_incidents_total{{cause="{cause}",strategy="{strategy}"}}') == [1], cause)  # noqa: B023
        assert 0 < ask("ttp_goodput_ratio")[0] < 1
        text = fetch("http://127.0.0.1:29401/metrics")
        assert not check("promtool", "check", "metrics", input=text)
        assert set(re.findall(r"\bttp_\w+", RULES.read_text())) <= set(re.findall(r"^ttp_\w+", text, re.MULTILINE))
        dashboard = json.loads((DEPLOY / "grafana" / "ttp.json").read_text())
        queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
        assert len(queries) > 20
        assert [
            query for query in queries if not ask(query.replace("$job", "ttp").replace("$__rate_interval", "1m"))
        ] == []
        job.finish(launcher)


def test_promtool_passes_the_configuration_and_each_alert_fires_only_when_it_should():
    check("promtool", "check", "config", DEPLOY / "prometheus" / "prometheus.yml")
    check("promtool", "check", "rules", "--lint-fatal", RULES)
    cases = Path(__file__).with_name("alerts_test.yml")
    check("promtool", "test", "rules", cases)
    assert set(re.findall(r"alert: (\w+)", RULES.read_text())) == set(
        re.findall(r'alertname="(\w+)"', cases.read_text())
    )


def test_the_compose_file_is_valid_and_its_controller_starts_where_prometheus_looks(tmp_path):
    env = {"TTP_USER": "1:1", "TTP_RUN_DIR": str(tmp_path), "TTP_WORLD_SIZE": "2", "GRAFANA_PASSWORD": "x"}
    services = json.loads(check("docker-compose", "config", "--format=json", cwd=DEPLOY, env=os.environ | env))[
        "services"
    ]
    mounts = [mount for service in services.values() for mount in service["volumes"] if mount["type"] == "bind"]
    assert all(Path(mount["source"]).exists() for mount in mounts)
    variables = services["controller"]["environment"]
    assert variables["TTP_METRICS_LISTEN"] in (DEPLOY / "prometheus" / "prometheus.yml").read_text()
    # Another test has that port.
    with Command(tmp_path, BIN / "ttp-controller", env=variables | {"TTP_METRICS_LISTEN": "127.0.0.1:0"}) as daemon:
        daemon.wait_for_output("status page at http://127.0.0.1:29402/")


def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "ttp-controller@job.service"
    unit.write_text((DEPLOY / "ttp-controller@.service").read_text().replace("/opt/ttp/bin", str(BIN)))
    assert unit.name not in check("systemd-analyze", "verify", unit)
