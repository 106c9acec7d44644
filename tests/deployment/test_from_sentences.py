"""From raw sentences to a served classifier, by the example and by the manual's page."""

import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

ROOT = Path(__file__).parents[2]
pytest.importorskip("onnxruntime")


def test_the_example_serves_real_sentences(data_folder, tmp_path, monkeypatch, capsys):
    pytest.importorskip("transformers")
    table = pd.read_csv(data_folder / "clinc150.csv").groupby("intent").head(20)[:600]
    table.to_csv(tmp_path / "intents.csv")
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["intents.py", "intents.csv", "intents.onnx"])
    found = runpy.run_path(str(ROOT / "examples" / "intents.py"))
    assert found["classifier"].certificate_() < 0.2 and found["caught"] > 0.5
    example = found["table"][found["is_example"]].iloc[0]
    monkeypatch.setattr(sys, "argv", ["serve", "intents.onnx", example["text"], "volcanic basalt"])
    capsys.readouterr()
    runpy.run_path(str(ROOT / "examples" / "serve_intents.py"))
    answers = [line.split(" -> ")[1] for line in capsys.readouterr().out.splitlines()]
    assert answers == [example["intent"], "none of these"]


def test_the_page_runs_with_a_stand_in_for_its_encoder(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    centres = dict(zip(map(str, range(150)), rng.normal(size=(150, 128)), strict=True))

    def encode(texts):
        rows = [centres.get(text, np.zeros(128)) for text in texts] + rng.normal(
            size=(len(texts), 128)
        )
        return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)

    class Encoder:
        def __init__(self, name):
            self.encode = encode

    monkeypatch.setitem(
        sys.modules, "sentence_transformers", SimpleNamespace(SentenceTransformer=Encoder)
    )
    monkeypatch.chdir(tmp_path)
    numbers = np.arange(3000) % 150
    table = pd.DataFrame({"text": numbers, "intent": numbers}).astype(str)
    monkeypatch.setattr(pd, "read_csv", lambda name: table)
    page = (ROOT / "docs" / "new-classes.md").read_text()
    namespace = {}
    for code in re.findall(r"<!-- not run -->\n```python\n(.*?)```", page, re.DOTALL):
        exec(code, namespace)
    assert namespace["label"][0] in namespace["labels"]
    assert 0.85 < np.mean(namespace["replies"] == namespace["answers"][500:]) < 1
