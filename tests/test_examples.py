import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, *arguments):
    command = [sys.executable, EXAMPLES / f"{name}.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def assert_learns(result):
    assert result.returncode == 0, result.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.parametrize("name", ["demo", "hierarchical_tagger", "pytorch_frame_model"])
def test_the_loss_falls(name):
    if name == "pytorch_frame_model":
        pytest.importorskip("torch_frame")
    assert_learns(run(name))


def test_the_language_model_learns_padded_and_packed():
    result = run("language_model")
    assert_learns(result)
    assert re.findall(r"(\w+): [\d,]+ useful tokens", result.stdout) == ["padded", "packed"]


def test_the_demo_reads_json_lines_as_windows_saves_them(tmp_path):
    document = json.dumps(
        {"id": 1, "words": [["2020-01-01", "é"], []], "tags": [["DATE", "O"], []]}
    )
    path = tmp_path / "documents.jsonl"
    path.write_text(f"{document}\r\n\r\n{document}", encoding="utf-8-sig")
    assert_learns(run("demo", path))
    path.write_text(f'{document}\n{{"words": [["a"]], "tags": [[]]}}')
    assert "line 2" in run("demo", path).stderr


@pytest.mark.parametrize(
    "bad", [b"hello", b"[1]", b'{"words": [["a"]]', b'{"words": [[1]]}', b'{"words": [["\xe9"]]}']
)
def test_a_bad_json_line_is_named(bad, tmp_path):
    good = b'{"words": [["a"]], "tags": [["O"]]}\n'
    (tmp_path / "a.jsonl").write_bytes(good * 3 + b"\n" + bad + b"\n" + good)
    with pytest.raises(SystemExit, match=r"a\.jsonl, line 5: "):
        runpy.run_path(EXAMPLES / "corpus.py")["load_documents"](tmp_path / "a.jsonl")


def test_the_recommender_serves_a_request_from_its_saved_encoders():
    result = run("recommender")
    assert_learns(result)
    last, *recommended = map(int, re.findall(r"sku-(\d+)", result.stdout)[1:])
    assert (last + 1) % 500 in recommended  # which is what the generated customers do most
