"""The summary, logs, the report and the HTTP servers of a real job."""

import http.client
import json
import re

from chained import CHAIN, ENV, Chained
from processes import operate, run_ttp, start_ttp, write


def get(address, path="/", method="GET", **headers):
    connection = http.client.HTTPConnection(address)
    connection.request(method, path, headers=headers)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def test_a_job_with_a_fault_shows_it_in_json_logs_on_its_page_and_in_its_report(tmp_path):
    job = Chained(tmp_path)
    job.size = 2
    with start_ttp(tmp_path, "--log-format=json", CHAIN, ranks=2, env=ENV) as launcher:
        job.wait_for_steps()
        job.kill_rank(1)
        job.wait_for_incident(1)
        addresses = json.loads(job.run_dir.holder.read_text())
        page, metrics = addresses["page"], addresses["metrics"]
        assert (page.startswith("127.0.0.1:"), "killed by SIGKILL" in get(page)[1]) == (True, True)
        assert get(metrics, "/healthz") == (200, "leader\n")
        refused = get(page, Host="elsewhere.example"), get(page, method="POST"), get(page, "/../etc"), get(metrics)
        assert [status for status, _ in refused] == [421, 501, 404, 404]
        job.finish(launcher)
        lines = [json.loads(line) for line in launcher.output.splitlines()]
    found, steps = {key: value for line in lines for key, value in line.items()}, job.commits()[-1][0]
    assert (found["incident"]["category"], found["incident"]["ranks"]) == ("process-lost", [1])
    summary = found["summary"]
    assert (summary["step"], summary["incidents"], found["checkpoint"][-9:]) == (steps, 1, f"{steps:09d}")
    assert 0 < found["incident"]["lost_s"] <= summary["lost_s"] + 1e-6 < summary["elapsed_s"]
    assert {line["rank"] for line in lines if "finished at step" in line["message"]} == {0, 1}
    assert json.loads(operate(tmp_path, "report", "--json").stdout)["summary"]["step"] == steps
    assert re.search(r"from step 0 to \d+ in .*; 1 incident, .* lost, goodput \d", operate(tmp_path, "report").stderr)
    assert "killed by SIGKILL" in (job.run_dir.path / "report.html").read_text()
    logs = operate(tmp_path, "logs", "--rank=1").stdout.splitlines()
    assert (len(logs), "a new process" in logs[0], logs[1]) == (2, True, f"[rank 1] rank 1 finished at step {steps}")


def test_a_ranks_own_variables_are_there_before_its_libraries_are_loaded(tmp_path):
    script = write(tmp_path, "import os, zoneinfo\nprint(os.environ['RANK'], zoneinfo.TZPATH == ('/own',))")
    assert run_ttp(tmp_path, "--rank-env=1-2:PYTHONTZPATH=/own", script, ranks=3).code == 0
    assert operate(tmp_path, "logs").stdout.splitlines() == ["[rank 0] 0 False", "[rank 1] 1 True", "[rank 2] 2 True"]
