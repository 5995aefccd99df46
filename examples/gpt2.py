"""GPT-2 with its layers under `scan`, read from and written to Hugging Face's files."""

import dataclasses
import hashlib
import json
import pathlib
import shutil
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
import tokenizers

# The names are Hugging Face's. Under "h" are those of a layer, with all layers stacked.
Params = dict[str, Any]

_CONFIG, _TOKENIZER, _WEIGHTS = _FILES = "config.json", "tokenizer.json", "model.safetensors"
_OUTSIDE = "wte.weight", "wpe.weight", "ln_f.weight", "ln_f.bias"
_IN_A_LAYER = [
    f"{part}.{kind}"
    for part in ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
    for kind in ("weight", "bias")
]
_DEFAULTS = {"n_layer": 12, "n_head": 12, "n_positions": 1024, "layer_norm_epsilon": 1e-5}
# Other values of these would need other arithmetic. A configuration may leave them out.
_ASSUMED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


@dataclasses.dataclass(frozen=True)
class GPT2:
    """All but the weights. It has no dropout."""

    folder: pathlib.Path
    layers: int
    heads: int
    positions: int
    epsilon: float
    tokenizer: tokenizers.Tokenizer

    @classmethod
    def open(cls, name: str) -> "GPT2":
        """`name` is a folder, or a model on Hugging Face, which is downloaded once."""
        folder = pathlib.Path(name)
        if not folder.is_dir():
            if name.startswith((".", "/")) or len(folder.parts) > 2:
                raise ValueError("there is no such folder")
            files = [huggingface_hub.hf_hub_download(name, file) for file in _FILES]
            folder = pathlib.Path(files[0]).parent
        if missing := [file for file in _FILES if not (folder / file).is_file()]:
            raise ValueError(f"it has no {missing[0]}")
        config = json.loads((folder / _CONFIG).read_text())
        for key, value in _ASSUMED.items():
            if config.get(key, value) != value:
                raise ValueError(f"its {key} is {config[key]!r}, and GPT-2's is {value!r}")
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / _TOKENIZER))
        tokenizer.no_truncation()  # A saved tokenizer may be set to cut or pad each text.
        tokenizer.no_padding()
        with safetensors.safe_open(folder / _WEIGHTS, "numpy") as weights:
            names = {x.removeprefix("transformer."): x for x in weights.offset_keys()}
            rows = weights.get_slice(names["wte.weight"]).get_shape()[0]
        if (tokens := tokenizer.get_vocab_size()) > rows:
            raise ValueError(f"its tokenizer has {tokens} tokens, and its embedding only {rows}")
        sizes = (config.get(key, default) for key, default in _DEFAULTS.items())
        return cls(folder, *sizes, tokenizer)

    def encode(self, text: str) -> np.ndarray:
        return np.array(self.tokenizer.encode(text).ids, np.int32)

    def digest(self) -> str:
        """A hash of the weights."""
        with (self.folder / _WEIGHTS).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def read(self) -> Params:
        """The weights, on the host."""
        saved = safetensors.numpy.load_file(self.folder / _WEIGHTS)
        saved = {name.removeprefix("transformer."): x for name, x in saved.items()}
        stacks = {
            name: np.stack([saved[f"h.{i}.{name}"] for i in range(self.layers)])
            for name in _IN_A_LAYER
        }
        return {"h": stacks, **{name: saved[name] for name in _OUTSIDE}}

    def write(self, params: Params, folder: pathlib.Path) -> None:
        """A model in float32 that `open` and the `transformers` library can load."""
        params = jax.tree.map(lambda x: np.asarray(x, np.float32), params)
        layers = {
            f"h.{i}.{name}": x for name, stack in params["h"].items() for i, x in enumerate(stack)
        }
        folder.mkdir(exist_ok=True)
        saved = layers | {name: params[name] for name in _OUTSIDE}
        safetensors.numpy.save_file(saved, folder / _WEIGHTS, {"format": "pt"})
        config = json.loads((self.folder / _CONFIG).read_text()) | {"dtype": "float32"}
        (folder / _CONFIG).write_text(json.dumps(config, indent=1) + "\n")
        shutil.copyfile(self.folder / _TOKENIZER, folder / _TOKENIZER)

    def loss(self, params: Params, windows: jax.Array, dtype: Any = jnp.float32) -> jax.Array:
        """The mean cross-entropy of each next token. Matrix products take operands in `dtype`."""

        def product(x: jax.Array, matrix: jax.Array) -> jax.Array:
            # Casting here, under `checkpoint`, spares a copy of all layers in `dtype`.
            return jnp.matmul(x.astype(dtype), matrix.astype(dtype), preferred_element_type="f")

        def dense(x: jax.Array, params: Params, name: str) -> jax.Array:
            return product(x, params[f"{name}.weight"]) + params[f"{name}.bias"]

        def norm(x: jax.Array, params: Params, name: str) -> jax.Array:
            x = jax.nn.standardize(x, epsilon=self.epsilon)
            return x * params[f"{name}.weight"] + params[f"{name}.bias"]

        @jax.checkpoint
        def layer(x: jax.Array, params: Params) -> tuple[jax.Array, None]:
            qkv = dense(norm(x, params, "ln_1"), params, "attn.c_attn").astype(dtype)
            q, k, v = jnp.unstack(qkv.reshape(*x.shape[:2], 3, self.heads, -1), axis=2)
            attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
            x += dense(attended.reshape(x.shape), params, "attn.c_proj")
            hidden = jax.nn.gelu(dense(norm(x, params, "ln_2"), params, "mlp.c_fc"))
            return x + dense(hidden, params, "mlp.c_proj"), None

        @jax.checkpoint
        def of_one_text(x: jax.Array, targets: jax.Array) -> jax.Array:
            logits = product(x, params["wte.weight"].T)
            return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

        tokens, targets = windows[:, :-1], windows[:, 1:]
        x = (
            params["wte.weight"][tokens].astype(jnp.float32)
            + params["wpe.weight"][: tokens.shape[1]]
        )
        x = norm(jax.lax.scan(layer, x, params["h"])[0], params, "ln_f")
        # A whole batch's logits would take more memory than the weights.
        return jax.lax.map(lambda text: of_one_text(*text), (x, targets)).mean()
