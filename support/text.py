"""Instructions as numbers: hashed words, or a frozen CLIP, T5 or umT5."""

import re
import threading
import zlib
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from support.codecs import pretrained, weights_digest, whole_model
from support.errors import import_extra, require

BUCKETS = 2048
MAX_TOKENS = 64
CLASSES = {
    "t5": "T5EncoderModel",
    "umt5": "UMT5EncoderModel",
    "clip": "CLIPTextModelWithProjection",
    "clip_text_model": "CLIPTextModelWithProjection",
}


def hashed_words(text: str) -> np.ndarray:
    """(MAX_TOKENS,) ids below BUCKETS, with 0 for no word."""
    ids = np.zeros(MAX_TOKENS, np.int64)
    for place, word in enumerate(re.findall(r"\w+", text.casefold())[:MAX_TOKENS]):
        ids[place] = 1 + zlib.crc32(word.encode(errors="replace")) % (BUCKETS - 1)
    return ids


class TextEncoder:
    """One vector an instruction: CLIP's projected embedding, or the mean of T5's outputs."""

    def __init__(self, name: str, device: torch.device) -> None:
        transformers = import_extra("transformers")
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        read_config = partial(transformers.AutoConfig.from_pretrained, trust_remote_code=False)
        read_tokenizer = partial(transformers.AutoTokenizer.from_pretrained, trust_remote_code=False)
        config, subfolder = pretrained(read_config, name, "text_encoder", "--text_encoder")
        require(config.model_type in CLASSES, f"--text_encoder {name} is a {config.model_type}, not CLIP, T5 or umT5")
        self.is_clip = config.model_type in ("clip", "clip_text_model")
        kind = getattr(transformers, CLASSES[config.model_type])
        if config.model_type == "clip":
            config.text_config.projection_dim = config.projection_dim
            config = config.text_config
        self.model = whole_model(kind, name, subfolder, "--text_encoder", config=config)
        folder = "tokenizer" if subfolder else ""
        self.tokenizer, _ = pretrained(read_tokenizer, name, folder, "--text_encoder")
        self.identity = f"{kind.__name__} {weights_digest(self.model, sorted(self.tokenizer.get_vocab().items()))}"
        self.width: int = config.projection_dim if self.is_clip else config.d_model
        self.device = device
        self.lock = threading.Lock()

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        vectors = []
        with self.lock:
            self.model.to(self.device)
            for start in range(0, len(texts), 32):
                options = {"padding": True, "truncation": True, "max_length": MAX_TOKENS, "return_tensors": "pt"}
                tokens = self.tokenizer(list(texts[start : start + 32]), **options).to(self.device)
                output = self.model(input_ids=tokens.input_ids, attention_mask=tokens.attention_mask)
                if self.is_clip:
                    pooled = output.text_embeds
                else:
                    weights = tokens.attention_mask / tokens.attention_mask.sum(1, keepdim=True).clamp_min(1)
                    pooled = (output.last_hidden_state * weights[..., None]).sum(1)
                vectors.append(pooled.float().cpu().numpy())
        return np.concatenate(vectors)
