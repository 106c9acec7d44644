"""Two pretrained networks from Hugging Face, wrapped for the examples and the benchmarks."""

import numpy as np
import torch
from torch import nn
from transformers import AutoModel, AutoTokenizer


class SentenceEncoder:
    """Sentences to unit vectors: the mean over tokens of all-MiniLM-L6-v2."""

    name = "sentence-transformers/all-MiniLM-L6-v2"

    def __init__(self):
        self.tokenizer = AutoTokenizer.from_pretrained(self.name)
        self.model = AutoModel.from_pretrained(self.name).eval()

    @torch.no_grad()
    def __call__(self, texts):
        texts = list(texts)
        vectors = np.empty((len(texts), self.model.config.hidden_size), np.float32)
        by_length = np.argsort([len(text) for text in texts])  # Less padding.
        for batch in np.array_split(by_length, 1 + len(texts) // 128):
            tokens = self.tokenizer(
                [texts[i] for i in batch], padding=True, truncation=True, return_tensors="pt"
            )
            states = self.model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]
            vectors[batch] = nn.functional.normalize(states.sum(1))
        return vectors


class ImageEncoder(nn.Module):
    """RGB images with values 0 to 255, channels first, to the features of a frozen DINOv2."""

    def __init__(self, side=70):
        super().__init__()
        self.side = side
        self.model = AutoModel.from_pretrained("facebook/dinov2-small").requires_grad_(False)
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def forward(self, images):
        images = nn.functional.interpolate(
            (images / 255 - self.mean) / self.std, self.side, mode="bicubic"
        )
        return nn.functional.normalize(self.model(pixel_values=images).pooler_output)
