"""The example that fine-tunes GPT-2. A tiny model stands in, except against `transformers`."""

import importlib
import json
import shutil
from pydoc_data.topics import topics

import jax
import numpy as np
import pytest

from tests.support.pages import ROOT

pytestmark = pytest.mark.usefixtures("standard_promotion")

RECIPES = "float32", "least-memory"
WIDTH, LAYERS, POSITIONS, VOCABULARY = 64, 2, 32, 256


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        yield importlib.import_module("finetune_gpt2")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A text, and a random model with a token for each byte, in Hugging Face's files."""
    import safetensors.numpy
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder, rng = tmp_path_factory.mktemp("finetune"), np.random.default_rng(0)
    (folder / "text.txt").write_text(topics["specialnames"][:20_000], "utf-8")
    (model := folder / "tiny").mkdir()
    sizes = {"n_embd": WIDTH, "n_layer": LAYERS, "n_head": 2, "n_positions": POSITIONS}
    config = {"model_type": "gpt2", "vocab_size": VOCABULARY, "layer_norm_epsilon": 1e-3, **sizes}
    (model / "config.json").write_text(json.dumps(config))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({x: i for i, x in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(model / "tokenizer.json"))

    dense = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    layer = {name: (WIDTH * m, WIDTH * n) for name, (m, n) in dense.items()}
    layer |= {"ln_1": (WIDTH,), "ln_2": (WIDTH,)}
    parts = {f"h.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    shapes = {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (POSITIONS, WIDTH)}
    for name, shape in (parts | {"ln_f": (WIDTH,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    weights = {
        f"transformer.{name}": rng.normal("ln_" in name and "weight" in name, 0.1, x).astype("f")
        for name, x in shapes.items()
    }
    safetensors.numpy.save_file(weights, model / "model.safetensors", {"format": "pt"})
    return folder


def options(folder, out, *more, text="text.txt"):
    places = folder / text, "--model", folder / "tiny", "--out", out
    sizes = ["--steps", "12", "--batch", "4", "--context", "16", "--save-every", "5"]
    return [*map(str, places), *sizes, "--rate", "1e-2", *more]


def table(printed):
    rows = (line.split() for line in printed.splitlines()[-2:])
    return {name: [float(x) for x in figures] for name, *figures in rows}


@pytest.fixture(scope="module")
def unbroken(example, folder):
    """The folder of a whole run."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        example.main(options(folder, folder / "unbroken"))
    return folder / "unbroken"


def test_both_recipes_learn_alike_and_resume_with_the_same_bits(
    example, folder, unbroken, tmp_path, monkeypatch, capsys
):
    batch_of, steps, interruptions = example.batch_of, [], []

    def interrupted(step, *args):
        if step in interruptions:
            interruptions.remove(step)
            raise KeyboardInterrupt
        steps.append(step)
        return batch_of(step, *args)

    monkeypatch.setattr(example, "batch_of", interrupted)
    for recipe, step in ("float32", 12), ("least-memory", 8):
        interruptions.append(step)
        with pytest.raises(SystemExit, match="The same command resumes"):
            example.main(options(folder, tmp_path, "--recipe", recipe))
    steps.clear()
    example.main(options(folder, tmp_path))
    assert [step for step in steps if step] == [11, 12, *range(6, 13)]
    for recipe in RECIPES:
        ours, whole = (x / recipe / "model" / "model.safetensors" for x in (tmp_path, unbroken))
        assert ours.read_bytes() == whole.read_bytes()

    wide, narrow = table(capsys.readouterr().out).values()
    assert wide[1] < wide[0] - 1.5
    assert narrow[:2] == pytest.approx(wide[:2], rel=0.02)
    assert narrow[2] < 0.5 * wide[2]


def refusal(example, capsys, argv):
    with pytest.raises(SystemExit) as caught:
        example.main(argv)
    assert caught.value.code == 2
    return capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "bad.txt is empty"),
        (b" \n", "bad.txt is empty"),
        (b"\xff" * 1000, "as UTF-8 text"),
        (b"x" * 169, "has 169 tokens, and --context 16 needs 170"),
    ],
    ids=["missing", "empty", "blank", "binary", "short"],
)
def test_a_bad_file_is_named(example, folder, tmp_path, capsys, content, message):
    if content is not None:
        (tmp_path / "bad.txt").write_bytes(content)
    argv = options(folder, tmp_path / "out", text=tmp_path / "bad.txt")
    assert message in (error := refusal(example, capsys, argv)) and "bad.txt" in error
    assert not (tmp_path / "out").exists()


def test_the_shortest_file_and_a_single_step_train(example, folder, tmp_path, capsys):
    (tmp_path / "short.txt").write_text("x" * 170)
    more = "--steps", "1", "--recipe", "float32"
    example.main(options(folder, tmp_path / "out", *more, text=tmp_path / "short.txt"))
    before, after = map(float, capsys.readouterr().out.split()[-4:-2])
    assert after < before


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--steps", "0"], "--steps must be a positive number, but is 0"),
        (["--rate", "nan"], "--rate must be a positive number"),
        (["--context", "33"], "the model has 32 positions"),
        (["--model", str(ROOT / "docs")], "it has no config.json"),
        (["--model", "./missing"], "there is no such folder"),
        (["--out", str(ROOT / "README.md")], "--out: cannot use"),
    ],
)
def test_a_bad_option_is_named(example, folder, tmp_path, capsys, more, message):
    assert message in refusal(example, capsys, options(folder, tmp_path, *more))


def test_a_model_with_other_arithmetic_is_refused(example, folder, tmp_path, capsys):
    model = shutil.copytree(folder / "tiny", tmp_path / "relu")
    (model / "config.json").write_text('{"activation_function": "relu"}')
    argv = options(folder, tmp_path, "--model", str(model))
    assert "its activation_function is 'relu'" in refusal(example, capsys, argv)


def test_a_checkpoint_of_other_settings_is_kept(example, folder, unbroken, tmp_path, capsys):
    before = sorted(unbroken.rglob("*")), (unbroken / "settings.json").read_text()
    argv = options(folder, unbroken, "--steps", "20")
    assert "a run with --steps 12, not 20" in refusal(example, capsys, argv)
    (tmp_path / "other.txt").write_text("Another text. " * 100)
    argv = options(folder, unbroken, text=tmp_path / "other.txt")
    assert "the text's hash" in refusal(example, capsys, argv)
    assert (sorted(unbroken.rglob("*")), (unbroken / "settings.json").read_text()) == before


def test_a_trained_model_is_not_overwritten(example, folder, unbroken, tmp_path, capsys):
    out = shutil.copytree(unbroken, tmp_path / "out", ignore=shutil.ignore_patterns("checkpoints"))
    argv = options(folder, out, "--model", str(out / "float32" / "model"))
    assert "the model's hash" in refusal(example, capsys, argv)
    (out / "settings.json").unlink()
    assert "settings.json" in refusal(example, capsys, options(folder, out))


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_model_with_a_cut_file_is_refused(example, folder, tmp_path, capsys, file):
    model = shutil.copytree(folder / "tiny", tmp_path / "cut")
    (model / file).write_bytes((model / file).read_bytes()[:-10])
    argv = options(folder, tmp_path, "--model", str(model))
    assert "--model: cannot load" in refusal(example, capsys, argv)


def test_a_saved_tokenizer_neither_cuts_the_text_nor_outgrows_the_model(example, folder, tmp_path):
    model = shutil.copytree(folder / "tiny", tmp_path / "other")
    tokenizer = example.GPT2.open(str(model)).tokenizer
    tokenizer.enable_truncation(8)
    tokenizer.save(str(model / "tokenizer.json"))
    assert len(example.GPT2.open(str(model)).encode("x" * 100)) == 100
    tokenizer.add_tokens(["new"])
    tokenizer.save(str(model / "tokenizer.json"))
    with pytest.raises(ValueError, match="257 tokens, and its embedding only 256"):
        example.GPT2.open(str(model))


def test_the_check_stops_at_a_model_that_is_not_gpt2(example, folder, monkeypatch):
    monkeypatch.setattr(example, "CHECK_TEXT", example.CHECK_TEXT[:POSITIONS])
    with pytest.raises(SystemExit, match="was not read as"):
        example.check(example.GPT2.open(str(folder / "tiny")))


def loss_in_transformers(name, tokens):
    torch, transformers = (pytest.importorskip(x) for x in ("torch", "transformers"))
    model, tokens = transformers.GPT2LMHeadModel.from_pretrained(name), torch.tensor(tokens)
    return model.eval()(tokens, labels=tokens).loss.item()


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_trained_model_has_the_same_loss_in_transformers(example, folder, unbroken, recipe):
    model = example.GPT2.open(str(unbroken / recipe / "model"))
    tokens = model.encode((folder / "text.txt").read_text("utf-8"))[: 3 * POSITIONS].reshape(3, -1)
    expected = loss_in_transformers(model.folder, tokens.tolist())
    assert model.loss(model.read(), tokens) == pytest.approx(expected, abs=1e-5)


def test_the_pretrained_model_has_the_loss_of_transformers(example, capsys):
    """It downloads 550 MB, so it runs only where `transformers` is installed, as in CI."""
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(example.MODEL)
    expected = loss_in_transformers(example.MODEL, [tokenizer(example.CHECK_TEXT).input_ids])
    assert pytest.approx(expected, abs=1e-4) == example.CHECK_LOSS
    example.check(example.GPT2.open(example.MODEL))
    assert f"text is {expected:.3f}" in capsys.readouterr().out
