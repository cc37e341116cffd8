"""`ballast parity`: its verdicts, and what it says of a reference that it cannot use."""

import json
import math
import struct
import subprocess

import pytest
from rig import BALLAST, LLAMA, TINY

REFERENCE = LLAMA / "reference.safetensors"
N_VOCAB = 256
CODES = {"I32": "i", "F32": "f"}


def parity(*flags, model=LLAMA):
    command = [BALLAST, "parity", model, "--device=cpu", "--threads=1", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def verdict(reference, *flags, **options):
    run = parity("--reference", reference, "--json", *flags, **options)
    report = json.loads(run.stdout)
    assert report["version"] == 1
    assert run.returncode == {"passed": 0, "failed": 1, "missing": 3, "invalid": 4, "error": 5}[report["status"]]
    return report


class Reference:
    """The tiny Llama's, to be changed and saved."""

    def __init__(self, folder):
        data = REFERENCE.read_bytes()
        start = 8 + struct.unpack_from("<Q", data)[0]
        self.path, self.header = folder / "changed.safetensors", json.loads(data[8:start])
        self.metadata, self.values = self.header.pop("__metadata__"), {}
        for name, entry in self.header.items():
            layout = f"<{math.prod(entry['shape'])}{CODES[entry['dtype']]}"
            self.values[name] = list(struct.unpack_from(layout, data, start + entry["data_offsets"][0]))

    def save(self):
        header, data = {"__metadata__": self.metadata}, b""
        for name, values in self.values.items():
            entry = self.header[name]
            packed = struct.pack(f"<{len(values)}{CODES[entry['dtype']]}", *values)
            shape = [len(values) // math.prod(entry["shape"][1:]), *entry["shape"][1:]]
            header[name] = entry | {"shape": shape, "data_offsets": [len(data), len(data) + len(packed)]}
            data += packed
        text = json.dumps(header).encode()
        self.path.write_bytes(struct.pack("<Q", len(text)) + text + data)
        return self.path


@pytest.fixture
def reference(tmp_path):
    return Reference(tmp_path)


def test_a_model_passes_against_its_own_reference(reference):
    report = verdict(REFERENCE)
    assert (report["status"], report["limits"]) == ("passed", {"max_kl": 1e-5, "tie": 1e-4})
    assert report["greedy"] == {"tokens": 64, "matching_prefix": 64, "different": 0}
    assert [row["position"] for row in report["positions"]] == reference.values["positions"]
    assert all(row["top_token"] == row["reference_top_token"] for row in report["positions"])

    table = parity("--reference", REFERENCE)
    lines = table.stdout.splitlines()
    assert (table.returncode, lines[-1].split()) == (0, ["Parity", "passed"])
    for line, row in zip(lines[1:], report["positions"], strict=False):
        assert [float(word) for word in line.split()] == pytest.approx(list(row.values()), rel=0.01)


def test_a_changed_logit_is_measured_and_the_limits_decide(reference):
    row = reference.values["logits"][:N_VOCAB]
    lowest = row.index(min(row))
    reference.values["logits"][lowest] = max(row) + 1
    report = verdict(reference.save())
    first, error = report["positions"][0], max(row) + 1 - min(row)
    assert (report["status"], first["reference_top_token"]) == ("failed", lowest)
    assert [first["max_error"], first["rmse"], report["max_lead_lost"]] == pytest.approx([error, error / 16, 1], 1e-3)
    assert report["max_kl"] == first["kl"] > 1
    for flags, status in (
        (["--max-kl=99"], "failed"),
        (["--tie=1.1"], "failed"),
        (["--max-kl=99", "--tie=1.1"], "passed"),
    ):
        assert verdict(reference.path, *flags)["status"] == status


def test_a_different_greedy_token_ends_the_matching_prefix(reference):
    reference.values["greedy"][40] ^= 1
    report = verdict(reference.save(), "--max-kl=99")
    assert (report["status"], report["greedy"]["matching_prefix"]) == ("failed", 40)
    assert report["greedy"]["different"] >= 1


def test_worker_options_apply():
    report = verdict(TINY / "reference.safetensors", "--quantization=int4", model=TINY)
    assert (report["status"], report["limits"]) == ("failed", {"max_kl": 0.01, "tie": 0.25})
    assert "--max-model-len is 100" in verdict(REFERENCE, "--max-model-len=100")["error"]


def test_a_missing_reference_is_not_a_pass(tmp_path):
    assert verdict(tmp_path / "absent")["status"] == "missing"
    run = parity("--reference", tmp_path / "absent")
    assert (run.returncode, run.stdout) == (3, "") and "absent is missing" in run.stderr
    assert verdict(REFERENCE, model=tmp_path)["status"] == "error"


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda r: r.metadata.update(version="2"), "its version is 2"),
        (lambda r: r.metadata.clear(), "no 'version'"),
        (lambda r: r.values.pop("greedy"), "'greedy' is missing"),
        (lambda r: r.values.update(positions=[], logits=[]), "'positions' must be a non-empty"),
        (lambda r: r.header["prompt"].update(dtype="F32"), "'prompt' must be a non-empty I32"),
        (lambda r: r.values["margin"].pop(), "'margin' and 'greedy' differ"),
        (lambda r: r.values["positions"].pop(), "'logits' and 'positions' differ"),
        (lambda r: r.values["prompt"].append(N_VOCAB), "'prompt' holds the token id 256"),
        (lambda r: r.values.update(greedy=[-1] * 64), "'greedy' holds the token id -1"),
        (lambda r: r.values.update(positions=[133] * 16), "'positions' holds 133"),
        (lambda r: r.values.update(prompt=[1] * 4096), "the model's context is 4096"),
        (lambda r: r.values.update(logits=[math.nan] * 16 * N_VOCAB), "'logits' holds a value that is not finite"),
    ],
)
def test_a_malformed_reference_is_named(reference, change, cause):
    change(reference)
    report = verdict(reference.save())
    assert report["status"] == "invalid" and cause in report["error"] and reference.path.name in report["error"]


def test_other_files_are_not_references(tmp_path):
    assert "vocabulary has 256 tokens, and the model's has 1003" in verdict(REFERENCE, model=TINY)["error"]
    (tmp_path / "cut").write_bytes(REFERENCE.read_bytes()[:-9])
    for path in tmp_path / "cut", tmp_path, LLAMA / "config.json", LLAMA / "model.safetensors":
        assert verdict(path)["status"] == "invalid"


@pytest.mark.parametrize("flag", ["--max-kl=-1", "--tie=nan", "--tie=1x", "--speculation=3", "--load-format=dummy"])
def test_bad_usage(flag):
    run = parity("--reference", REFERENCE, flag)
    assert run.returncode == 2 and flag.split("=")[0] in run.stderr


def test_the_reference_must_be_named():
    run = parity()
    assert run.returncode == 2 and "--reference is required" in run.stderr
