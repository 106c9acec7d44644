"""Answer sentences with the file that examples/intents.py wrote, without torch or skmeta.

Usage: python examples/serve_intents.py MODEL.onnx SENTENCE...
It needs only: pip install onnxruntime tokenizers huggingface_hub
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from onnxruntime import InferenceSession
from tokenizers import Tokenizer

ENCODER = "Xenova/all-MiniLM-L6-v2"  # The same encoder, as an ONNX file.

if len(sys.argv) < 3:
    sys.exit(__doc__)
tokenizer = Tokenizer.from_file(hf_hub_download(ENCODER, "tokenizer.json"))
tokenizer.no_padding()
encoder = InferenceSession(hf_hub_download(ENCODER, "onnx/model.onnx"))
classifier = InferenceSession(sys.argv[1])

for sentence in sys.argv[2:]:
    ids = np.array([tokenizer.encode(sentence).ids])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    row = encoder.run(None, inputs)[0].mean(1)
    label, is_known = classifier.run(["label", "is_known"], {"X": row / np.linalg.norm(row)})
    print(f"{sentence} -> {label[0] if is_known[0] else 'none of these'}")
