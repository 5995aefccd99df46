"""GPT-2 with its layers under `scan`, read from and written to Hugging Face's files."""

import dataclasses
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

    @classmethod
    def open(cls, name: str) -> "GPT2":
        """`name` is a folder, or a model on Hugging Face, which is downloaded once."""
        folder = pathlib.Path(name)
        if not folder.is_dir():
            files = [huggingface_hub.hf_hub_download(name, file) for file in _FILES]
            folder = pathlib.Path(files[0]).parent
        if missing := [file for file in _FILES if not (folder / file).is_file()]:
            raise ValueError(f"it has no {missing[0]}")
        config = json.loads((folder / _CONFIG).read_text())
        for key, value in _ASSUMED.items():
            if config.get(key, value) != value:
                raise ValueError(f"its {key} is {config[key]!r}, and GPT-2's is {value!r}")
        keys = "n_layer", "n_head", "n_positions", "layer_norm_epsilon"
        return cls(folder, *(config[key] for key in keys))

    def encode(self, text: str) -> np.ndarray:
        tokenizer = tokenizers.Tokenizer.from_file(str(self.folder / _TOKENIZER))
        return np.array(tokenizer.encode(text).ids, np.int32)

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
        for file in _CONFIG, _TOKENIZER:
            shutil.copyfile(self.folder / file, folder / file)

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
