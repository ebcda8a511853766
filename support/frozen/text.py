"""Instructions as numbers: hashed words, or a frozen CLIP, T5 or umT5."""

import hashlib
import re
import threading
import zlib
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import nn

from support.errors import import_extra, require
from support.frozen.codecs import pretrained, whole_model
from support.legacy.encoders import text_identities
from support.storage.files import digest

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


def identity_of(model: nn.Module, vocabulary: dict[str, int]) -> str:
    """The same under every version of transformers.

    Versions differ in the names of classes and tensors, in buffers, in which tensors are tied, in the precision that
    they load in, and in the special tokens that they add. So only the set of weights counts, rounded to bfloat16, and
    the tokens that are not in angle brackets.
    """
    rounded = (weight.detach().bfloat16().flatten().view(torch.uint8) for weight in model.parameters())
    weights = {hashlib.sha256(weight.numpy().data).hexdigest() for weight in rounded}
    words = {word: number for word, number in vocabulary.items() if not re.fullmatch("<.+>", word)}
    return digest([sorted(weights), words])


class TextEncoder:
    """One vector an instruction: CLIP's projected embedding, or the mean of T5's outputs."""

    lock = threading.Lock()

    def __init__(self, name: str, device: torch.device, stored: str = "") -> None:
        """It keeps the identity that a checkpoint has `stored`, if an earlier release gave that one to this encoder."""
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
        self.identity = identity_of(self.model, self.tokenizer.get_vocab())
        if stored and stored != self.identity and stored in text_identities(self.model, self.tokenizer.get_vocab()):
            self.identity = stored
        self.width: int = config.projection_dim if self.is_clip else config.d_model
        self.device = device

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
