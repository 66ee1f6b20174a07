"""The step runner of `make gpu-check`, and the path of its figures into the docs."""

import json
import shlex

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch

from benchmarks import gpu_check, gpu_docs
from benchmarks.gpu_check import Step
from benchmarks.gpu_heads import TorchNetwork
from prae_deploy.benchmark.report import TimingRow, TimingTable, save_json
from prae_deploy.benchmark.timing import Timing


def read_report(directory):
    return json.loads((directory / "report.json").read_text())


def test_essential_steps_come_first_and_time_out_within_three_minutes(tmp_path):
    steps = gpu_check.list_steps(tmp_path, None)
    essential_steps = [step for step in steps if step.essential]
    assert steps[: len(essential_steps)] == essential_steps
    assert {"tests", "latency", "sanitizer"} <= {step.name for step in essential_steps}
    assert sum(step.timeout_seconds for step in essential_steps) <= 180


def test_failure_and_timeout_keep_output_and_do_not_stop_later_steps(tmp_path, capsys):
    timings = json.dumps({"machine": {"GPU": "test"}, "tables": [{"title": "table"}]})
    timings_path = shlex.quote(str(tmp_path / "last.json"))
    steps = [
        Step("failing", 60, "echo first line; exit 3", needs_gpu=False),
        Step("hanging", 1, "echo second line; sleep 600 & wait", needs_gpu=False),
        Step("optional", 60, "exit 1", needs_gpu=False, required_package="no-such-package"),
        Step("last", 60, f"echo {shlex.quote(timings)} > {timings_path}", needs_gpu=False),
    ]
    assert not gpu_check.run_steps(steps, tmp_path)
    report = read_report(tmp_path)
    statuses = [step["status"] for step in report["steps"]]
    assert statuses == ["failed", "timed out", gpu_check.NOT_INSTALLED, "passed"]
    assert report["tables"] == [{"title": "table"}]
    for text in (capsys.readouterr().out, (tmp_path / "report.md").read_text()):
        assert "first line" in text and "second line" in text
    assert gpu_check.run_steps(steps[2:], tmp_path)


def test_output_is_printed_before_the_step_ends(tmp_path, monkeypatch):
    marker = tmp_path / "printed"
    monkeypatch.setattr(gpu_check, "print", lambda *_, **__: marker.touch(), raising=False)
    command = f"echo line; until [ -e {shlex.quote(str(marker))} ]; do sleep 0.01; done"
    assert gpu_check.run_step(Step("streaming", 60, command)) == ("passed", "line\n")


def test_json_report_replaces_only_the_generated_region_of_the_docs(tmp_path):
    medians = {gpu_docs.KERNELS: 1e-5, gpu_docs.EAGER: 5e-5, gpu_docs.PIPELINE: 6e-4}
    timings = {method: Timing.from_samples([median]) for method, median in medians.items()}
    tables = [
        TimingTable(gpu_docs.LATENCY_TITLE, "µs", [TimingRow("latency row", timings)]),
        TimingTable(
            gpu_docs.BOX_BRANCHES_TITLE, "µs", [TimingRow("branch row", timings, {"Ratio": "0.9"})]
        ),
    ]
    save_json(tables, tmp_path / "report.json")
    report = read_report(tmp_path)
    report["machine"]["GPU"] = "example GPU"
    docs = gpu_docs.DOCS_PATH.read_text(encoding="utf-8")
    updated = gpu_docs.insert_report(docs, report)
    assert "| latency row | 10.0 | 50.0 | 600 | 60.0× | 12.0× |" in updated
    assert "| branch row | 10.0 | 50.0 | 600 | 0.9 |" in updated
    assert updated.startswith(docs.partition("<!-- gpu-report -->")[0])
    assert updated.endswith(docs.partition("<!-- /gpu-report -->")[2])
    assert updated.count("The current kernels have not been timed") == 0


def test_torch_network_equals_onnxruntime(data):

    network = TorchNetwork(data / "models/yolov8n.onnx", "cpu", torch.float32)
    images = torch.rand(1, 3, 640, 640, generator=torch.Generator().manual_seed(0))
    model = ir.to_proto(ir.Model(network.graph, ir_version=8))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    expected = session.run(None, {network.graph.inputs[0].name: images.numpy()})
    for output, expected_output in zip(
        network.compute_outputs(images, network.outputs), expected, strict=True
    ):
        np.testing.assert_allclose(output, expected_output, atol=1e-3)
    assert [output.shape[1] for output in network.score_outputs] == [80] * 3
