"""routerctl replay, and the files of requests that it shares with bench."""

import json
import resource
import subprocess

import pytest
from long.replay_failover import check
from rig import MTP
from scripted import DONE, HOSTILE, ROUTERCTL, delta, event

REQUESTS = '{"messages": [{"role": "user", "content": "Grüße"}]}\n{"prompt": "b", "seed": 77}\n'


def says(*pieces, ids=(), logprobs=(), finish="stop", fingerprint="fp_1", **fields):
    """A script whose first event holds all but the pieces of text."""
    first = {"delta": fields, "token_ids": ids, "logprobs": {"content": [{"logprob": x} for x in logprobs]}}
    events = [event({"choices": [first], "system_fingerprint": fingerprint}), *(delta(content=p) for p in pieces)]
    return lambda _: [*events, delta(finish), DONE]


def calls(arguments):
    return [{"index": 0, "id": arguments, "function": {"name": "f", "arguments": arguments}}]


@pytest.fixture
def record(mock, tmp_path):
    def run(text=REQUESTS):
        (tmp_path / "in").write_bytes(text if isinstance(text, bytes) else text.encode())
        return mock.run("replay", tmp_path / "in", "--record", tmp_path / "out")

    return run


def test_a_recording_holds_seeds_and_replays_them(mock, record, tmp_path):
    mock.script = says("Grüß ", "dich", ids=[1, 2])
    assert record().returncode == 0
    header, *rows = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert (header["version"], header["requests"]) == (1, 2)
    assert [(row["request"]["seed"], row["fingerprint"]) for row in rows] == [(1, "fp_1"), (77, "fp_1")]
    assert rows[0]["output"] == [{"content": "Grüß dich", "finish_reason": "stop", "token_ids": [1, 2]}]

    mock.script = says("Gr", "üß dich", ids=[1, 2], fingerprint="fp_2")
    result = mock.run("replay", tmp_path / "out", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["exact"], mock.requests[:2]) == (0, 2, mock.requests[2:])
    assert report["replayed"] == {"hash": header["hash"], "fingerprints": ["fp_2"]}


@pytest.mark.parametrize(
    ("before", "after", "verdict", "shown"),
    [
        (says('{"a": 1, "b": 2}'), says('{"b":2,"a":1}'), "equal", "content at byte 2"),
        (says(tool_calls=calls('{"a": 1}')), says(tool_calls=calls('{"a":1}')), "equal", "tool_calls[0].arguments"),
        (says("a", ids=[1]), says("a"), "equal", "token_ids\n"),
        (says("a"), says("a", finish="length"), "equal", '"stop" became "length"'),
        (says("a b", ids=[1, 2]), says("a c", ids=[1, 3]), "different", 'content at token 1: "b" became "c"'),
        (says("a é"), says("a è" + HOSTILE), "different", 'content at byte 2: "é" became "è'),
        (says("ab", ids=[1, 2]), says("a", ids=[1]), "different", 'at token 1: "b" became ""'),
        (says(ids=[1, 2]), says(ids=[1, 3]), "different", "token_ids at token 1: 2 became 3"),
        (says('"a"'), says("a"), "different", "content at byte 0"),
        (says("a", reasoning="x"), says("a", reasoning_content="y"), "different", "reasoning at byte 0"),
        (says(tool_calls=calls("[1]")), says(tool_calls=calls("[2]")), "different", "arguments at byte 1"),
        (says("a", logprobs=[-1, -0.5]), says("a", logprobs=[-1, -0.50000006]), "different", "logprobs at token 1"),
        (says("a"), lambda _: (500, b"Broken."), "failed", "Broken."),
    ],
)
def test_verdicts(mock, record, tmp_path, before, after, verdict, shown):
    mock.script = before
    record()
    mock.script = lambda request: (after if request["seed"] == 77 else before)(request)
    table, strict = mock.run("replay", tmp_path / "out"), mock.run("replay", tmp_path / "out", "--json", "--exact")
    report = json.loads(strict.stdout)
    assert (table.returncode, strict.returncode) == (int(verdict != "equal"), 1)
    assert [(row["line"], row["verdict"]) for row in report["rows"]] == [(2, "exact"), (3, verdict)]
    assert report["recorded"]["hash"] != report["replayed"]["hash"]
    assert shown in table.stdout and table.stdout.replace("\n", "").isprintable()


def test_requests_are_kept_as_written(mock, record, tmp_path):
    rows = ['"temperature":0.7,', '"top_p":0.30000000000000004,', '"return_token_ids":false,']
    record("".join(f'{{{row}"prompt":"a"}}\n' for row in rows))
    assert all(row in (tmp_path / "out").read_text() for row in rows)
    assert ["return_token_ids" in request for request in mock.requests] == [True, True, False]


def test_a_failure_leaves_the_old_recording(mock, record, tmp_path):
    record()
    old = (tmp_path / "out").read_bytes()
    mock.script = lambda request: (400, b"Too long.") if request["seed"] == 77 else says("new")(request)
    result = record()
    assert (result.returncode, (tmp_path / "out").read_bytes()) == (1, old)
    assert "/in:2: " in result.stderr and "Too long." in result.stderr


def test_a_recording_that_cannot_be_written_whole_leaves_the_old_one(mock, record, tmp_path):
    record()
    old = (tmp_path / "out").read_bytes()
    result = subprocess.run(
        [ROUTERCTL, "--url", mock.url, "replay", tmp_path / "out", "--record", tmp_path / "out"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
        restore_signals=False,  # Python ignores SIGXFSZ, so the write fails as on a full disk.
        capture_output=True,
        timeout=60,
    )
    assert (result.returncode, b"cannot write" in result.stderr, (tmp_path / "out").read_bytes()) == (1, True, old)
    assert {path.name for path in tmp_path.iterdir()} == {"in", "out"}


def test_a_recording_goes_through_a_link_or_a_pipe_and_keeps_its_permissions(mock, record, tmp_path):
    (tmp_path / "kept").touch(0o640)
    (tmp_path / "out").symlink_to("kept")
    mode = (tmp_path / "kept").stat().st_mode
    assert record().returncode == 0
    assert ((tmp_path / "out").is_symlink(), (tmp_path / "kept").stat().st_mode) == (True, mode)
    piped = mock.run("replay", tmp_path / "in", "--record", "/dev/stdout")
    assert (piped.returncode, piped.stdout.splitlines()[:3]) == (0, (tmp_path / "kept").read_text().splitlines())


def test_a_replay_asks_for_the_model_that_was_recorded(mock, tmp_path):
    def models_asked(*args):
        mock.requests.clear()
        assert mock.run("replay", *args).returncode == 0
        return [request["model"] for request in mock.requests]

    mock.pages["/v1/models"] = (200, {"data": [{"id": "first"}, {"id": "second"}]})
    (tmp_path / "in").write_text('{"prompt": "a"}\n{"prompt": "b", "model": "foreign"}')
    assert models_asked(tmp_path / "in", "--record", tmp_path / "out", "--model=second") == ["second"] * 2
    assert models_asked(tmp_path / "out") == ["second"] * 2
    mock.pages["/v1/models"] = (200, {"data": [{"id": "renamed"}]})
    assert models_asked(tmp_path / "out") == ["renamed"] * 2


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + REQUESTS.replace("\n", "\r\n"),
        REQUESTS.replace("\n", "\r"),
        '{"version": 1}\n\n \t\n' + REQUESTS.strip(),
        REQUESTS.replace('"prompt"', '"messages": null, "prompt"'),
        "".join(f'{{"custom_id": "x", "body": {line}}}\n' for line in REQUESTS.splitlines()),
    ],
)
def test_files_as_people_save_them(record, tmp_path, text):
    record()
    clean = (tmp_path / "out").read_bytes()
    assert record(text).returncode == 0
    assert (tmp_path / "out").read_bytes() == clean
    assert record(clean).returncode == 0
    assert (tmp_path / "out").read_bytes() == clean


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("\n", "holds no request"),
        (REQUESTS.encode("utf-16"), "UTF-16"),
        (REQUESTS.encode("cp1252"), "save the file as UTF-8"),
        (REQUESTS + '\r\n{"prompt": "a",}', "/in:4: column 16"),
        (REQUESTS + '{"prompt": "a", "prompt": "b"}', "/in:3: column 24: duplicate"),
        (REQUESTS + '{"text": "a"}', "/in:3: a request needs"),
        ('{"messages": "a"}', '/in:1: "messages" must'),
        ('{"prompt": 5}', '/in:1: "prompt" must'),
        ('[{"prompt": "a"}]', "/in:1: each line"),
        ('{"version": 2}\n' + REQUESTS, '/in:1: this routerctl reads only files of "version": 1'),
    ],
)
def test_bad_files_name_the_line_and_the_cause(mock, record, tmp_path, text, named):
    for result in record(text), mock.run("bench", "--prompts-file", tmp_path / "in"):
        assert (result.returncode, mock.requests) == (2, [])
        assert named in result.stderr


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda lines: lines[:2], "holds 1 requests, and its first line says 2"),
        (lambda lines: lines[1:], "lacks its first line"),
        (lambda lines: [*lines[:2], lines[2].replace("dich", "euch")], "/out:3: the output does not match its hash"),
        (lambda _: REQUESTS.splitlines(), "/out:1: this request has no recorded output"),
    ],
)
def test_damaged_recordings(mock, record, tmp_path, damage, named):
    record()
    (tmp_path / "out").write_text("\n".join(damage((tmp_path / "out").read_text().splitlines())))
    result = mock.run("replay", tmp_path / "out")
    assert (result.returncode, len(mock.requests)) == (2, 2)
    assert named in result.stderr


def test_real_replay_is_exact_through_caching_speculation_and_a_lost_worker():
    check(str(MTP), n_requests=48, max_tokens=48, flags=[])
