"""`hf.export`, its command and `hf.load`. transformers' own loader is the independent check."""

import copy
import json
import shutil

import pytest
import torch
from support import assert_identical, relative_error

import torchfp8
from torchfp8 import Float8Tensor

transformers = pytest.importorskip("transformers")
compressed_tensors = pytest.importorskip("compressed_tensors")
from safetensors.torch import load_file, save_file  # noqa: E402
from tiny_models import tiny, tokens, with_lora  # noqa: E402

from torchfp8.hf import _files, _publish, export, load  # noqa: E402
from torchfp8.hf.__main__ import main  # noqa: E402

RECIPES = {"block": "blockwise", "row": "rowwise", "mx": "mxfp8"}
LAYER = "model.layers.0"
UP = f"{LAYER}.mlp.up_proj.weight"
pytestmark = pytest.mark.filterwarnings("ignore:torchfp8. (cuBLASLt|a weight)")


def tensors_in(directory):
    return {k: x for path in directory.glob("*.safetensors") for k, x in load_file(path).items()}


def as_bytes(tensors):
    return {key: x.flatten().view(torch.uint8) for key, x in tensors.items()}


def fp8_layers(directory):
    keys = [k for k, x in tensors_in(directory).items() if x.dtype == torch.float8_e4m3fn]
    return {key.split(".")[-2] for key in keys}


def settings_in(directory):
    return json.loads((directory / "config.json").read_text())


def left_out(directory):
    config = settings_in(directory)["quantization_config"]
    return config.get("ignore", config.get("modules_to_not_convert"))


def read_by_transformers(directory):
    config = transformers.AutoConfig.from_pretrained(directory)
    config.quantization_config["dequantize"] = True
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        directory, config=config, output_loading_info=True
    )
    assert not any(info.values())
    return {key: x for key, x in model.state_dict().items() if "_scale" not in key}


def rounded(weight, scheme):
    scaling = torchfp8.Recipe.preset(RECIPES[scheme]).output.b
    return torchfp8.quantize(weight, scaling).dequantize()


@pytest.mark.parametrize("scheme", RECIPES)
@pytest.mark.parametrize("family", ["llama", "phi3", "qwen3_moe", "mixtral"])
def test_transformers_and_load_read_our_weights(family, scheme, tmp_path):
    model = tiny(family, tie_word_embeddings=family == "llama")
    before, config = copy.deepcopy(model.state_dict()), model.config.to_dict()
    export(model, tmp_path, scheme=scheme)
    assert_identical(model.state_dict(), before)
    assert model.config.to_dict() == config
    expected = {k: rounded(x, scheme) if "_proj" in k else x for k, x in before.items()}
    assert_identical(read_by_transformers(tmp_path), expected)

    has_experts = family in ("qwen3_moe", "mixtral")
    routers = {f"{LAYER}.mlp.gate"} if has_experts else set()
    routers |= {f"{LAYER}.block_sparse_moe.gate"} if family == "mixtral" else set()
    assert set(left_out(tmp_path)) == {"lm_head", *routers}
    loaded = load(tmp_path)
    assert all(type(x) is Float8Tensor for k, x in loaded.named_parameters() if "_proj" in k)
    assert_identical(loaded.state_dict(), expected)
    assert not any(x.requires_grad for x in loaded.parameters())
    layers = [each for each in torchfp8.summary(loaded) if each.name.endswith("o_proj")]
    assert [(x.recipe, x.notes[0][:9]) for x in layers] == [(RECIPES[scheme], "stored as")]
    plain = load(tmp_path, frozen=False)
    assert {(type(x), x.requires_grad) for x in plain.parameters()} == {(torch.nn.Parameter, True)}
    assert_identical(plain.state_dict(), expected)


def test_block_leaves_out_a_width_of_192_and_what_is_fused_with_it(tmp_path):
    model = tiny(head_dim=192, num_key_value_heads=1, intermediate_size=1024)
    export(model, tmp_path, scheme="block")
    assert fp8_layers(tmp_path) == {"o_proj", "gate_proj", "up_proj", "down_proj"}
    assert left_out(tmp_path) == ["lm_head", *(f"{LAYER}.self_attn.{x}_proj" for x in "kqv")]
    expected = {
        key: rounded(x, "block") if "mlp" in key or "o_proj" in key else x
        for key, x in model.state_dict().items()
    }
    assert_identical(read_by_transformers(tmp_path), expected)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_width_of_192_needs_row_or_mx(family, tmp_path):
    model = tiny(family, hidden_size=192)
    with pytest.warns(UserWarning, match="only 0% .* Use the scheme 'row' or 'mx'"):
        export(model, tmp_path / "block")
    assert_identical(read_by_transformers(tmp_path / "block"), model.state_dict())
    for scheme in ("row", "mx"):
        export(model, tmp_path / scheme, scheme=scheme)
        expected = {
            k: rounded(x, scheme) if "_proj" in k else x for k, x in model.state_dict().items()
        }
        assert_identical(read_by_transformers(tmp_path / scheme), expected)


@pytest.mark.parametrize("scheme", RECIPES)
def test_the_bytes_are_those_that_training_multiplied(device, scheme, tmp_path):
    model = torchfp8.convert_to_float8(tiny().to(device), RECIPES[scheme], skip="v_proj")
    export(model, tmp_path / "a", scheme=scheme)
    assert fp8_layers(tmp_path / "a") == {"o_proj", "gate_proj", "up_proj", "down_proj"}
    scaling = torchfp8.Recipe.preset(RECIPES[scheme]).output.b
    multiplied = torch.ops.torchfp8.quantize(model.get_parameter(UP), scaling.text)[0]
    assert_identical(
        tensors_in(tmp_path / "a")[UP].view(torch.uint8), multiplied.cpu().view(torch.uint8)
    )

    torchfp8.convert_to_float8(model, RECIPES[scheme], skip=["q_proj", "k_proj", "v_proj"])
    loaded = load(tmp_path / "a", device_map=device)
    assert type(loaded.get_parameter(UP)) is Float8Tensor
    assert_identical(loaded(tokens(device)).logits, model(tokens(device)).logits)
    export(loaded, tmp_path / "b", scheme=scheme)
    assert_identical(as_bytes(tensors_in(tmp_path / "b")), as_bytes(tensors_in(tmp_path / "a")))


@pytest.mark.parametrize("scheme", ["block", "row"])
def test_a_whole_tensors_scale_is_exported_without_rounding_again(scheme, tmp_path):
    model = tiny(dtype=torch.float32).requires_grad_(False)
    export(torchfp8.convert_to_float8(model, store_frozen=True), tmp_path, scheme=scheme)
    assert_identical(read_by_transformers(tmp_path), model.state_dict())


@pytest.mark.parametrize("store", [False, True])
def test_adapters_are_merged_into_the_export_alone(store, tmp_path):
    model = with_lora(tiny(tie_word_embeddings=True), modules_to_save=["lm_head"])
    model.base_model.model.lm_head.weight.data += 1
    torchfp8.convert_to_float8(model, "rowwise", store_frozen=store, skip="o_proj", fuse=True)
    before = copy.deepcopy(model.state_dict())
    export(torch.compile(model), tmp_path / "a", scheme="row")
    assert_identical(model.state_dict(), before)
    export(model.merge_and_unload(), tmp_path / "b", scheme="row")
    assert_identical(as_bytes(tensors_in(tmp_path / "a")), as_bytes(tensors_in(tmp_path / "b")))
    assert left_out(tmp_path / "a") == ["lm_head", f"{LAYER}.self_attn.o_proj"]
    assert not settings_in(tmp_path / "a")["tie_word_embeddings"]


@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "FP8_BLOCK"])
def test_a_checkpoint_that_compressed_tensors_wrote_loads(preset, tmp_path):
    from compressed_tensors import ModelCompressor, quantization

    model = tiny()
    groups = {preset: ["Linear"]}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    expected = {}
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            rows, columns = layer.weight_scale.shape
            tiles = (
                layer.weight.detach().view(rows, layer.out_features // rows, columns, -1).float()
            )
            layer.weight_scale.data.copy_(tiles.abs().amax((1, 3)) / 448)
            expected[f"{name}.weight"] = layer.weight.detach().clone()
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    loaded, written = load(tmp_path), tensors_in(tmp_path)
    assert len(expected) == 7
    for key, original in expected.items():
        weight = loaded.get_parameter(key)
        assert_identical(weight.rowwise_data, written[key].view(torch.uint8))
        assert relative_error(weight, original) < 0.03
    loaded.load_state_dict(loaded.state_dict())
    assert_identical(loaded.get_parameter(UP).scale, written[f"{UP}_scale"].float())
    assert_identical(loaded.state_dict(), read_by_transformers(tmp_path))


def test_load_never_holds_a_weight_in_high_precision(tmp_path, monkeypatch):
    model = tiny()
    model.generation_config.max_new_tokens = 2
    export(model, tmp_path, scheme="mx")
    monkeypatch.delattr(Float8Tensor, "in_high_precision")
    loaded = load(tmp_path, dtype="float32", attn_implementation="eager", use_cache=False)
    assert (loaded.dtype, loaded.name_or_path) == (torch.float32, str(tmp_path))
    assert (loaded.config._attn_implementation, loaded.config.use_cache) == ("eager", False)
    assert loaded.generate(tokens()).shape == (2, 18)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_the_command_writes_what_export_does(family, tmp_path, capsys):
    model, source = tiny(family, tie_word_embeddings=True), tmp_path / "my model"
    model.save_pretrained(source, max_shard_size="200KB")
    (source / "tokenizer.json").write_text("{}")
    (source / "optimizer.pt").write_text("")
    export(model, tmp_path / "a", scheme="row")
    assert main(["export", str(source), str(tmp_path / "b"), "--scheme", "row"]) == 0
    assert "Exporting: 100%" in capsys.readouterr().err
    assert_identical(as_bytes(tensors_in(tmp_path / "b")), as_bytes(tensors_in(tmp_path / "a")))
    assert settings_in(tmp_path / "b") == settings_in(tmp_path / "a")
    assert {x.name for x in (tmp_path / "b").iterdir()} == {x.name for x in source.iterdir()} - {
        "optimizer.pt"
    }
    for arguments, message in (
        ([source, tmp_path / "b"], "--overwrite"),
        ([source, source, "--overwrite"], "is the source itself"),
        ([tmp_path / "b", tmp_path / "c"], "has a quantization_config"),
        ([tmp_path / "absent", tmp_path / "c"], "is no directory"),
    ):
        assert main(["export", *map(str, arguments)]) == 1
        assert message in capsys.readouterr().err
    assert not (tmp_path / "c").exists()


@pytest.mark.parametrize("key", [UP, "model.norm.weight"])
def test_a_failed_export_names_the_weight_and_changes_nothing(key, tmp_path, monkeypatch):
    monkeypatch.setattr(_publish, "SHARD_BYTES", 50_000)
    model = tiny()
    export(model, tmp_path / "old")
    (tmp_path / "old" / "notes.txt").write_text("mine")
    before = {x.name: x.read_bytes() for x in (tmp_path / "old").iterdir()}
    assert len(before) > 7
    assert len({x.stat().st_mode for x in (tmp_path / "old").iterdir()}) == 1
    with pytest.raises(FileExistsError, match="overwrite=True"):
        export(model, tmp_path / "old")
    model.get_parameter(key).data.view(-1)[5] = torch.nan
    for directory in ("old", "new"):
        with pytest.raises(ValueError, match=f"{key} holds Inf or NaN"):
            export(model, tmp_path / directory, overwrite=True)
    assert [x.name for x in tmp_path.iterdir()] == ["old"]
    assert {x.name: x.read_bytes() for x in (tmp_path / "old").iterdir()} == before

    monkeypatch.undo()
    export(tiny(), tmp_path / "old", overwrite=True)
    assert len(list((tmp_path / "old").glob("*.safetensors"))) == 1
    assert (tmp_path / "old" / "notes.txt").read_text() == "mine"


def test_export_refuses_what_no_loader_could_read(tmp_path):
    with pytest.raises(ValueError, match="scheme is 'rowwise'"):
        export(tiny(), tmp_path, scheme="rowwise")
    with pytest.raises(TypeError, match="Pass a transformers model"):
        export(torch.nn.Linear(128, 128), tmp_path)
    with pytest.raises(ValueError, match="offloaded or empty"):
        export(tiny().to("meta"), tmp_path)
    model = tiny()
    model.lm_head = torch.nn.Linear(128, 7, bias=False)
    with pytest.raises(ValueError, match=r"lm_head\.weight is \(7, 128\)"):
        export(model, tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    export(tiny(), directory := tmp_path_factory.mktemp("exported"))
    return directory


SHARD, SCALE = "model-00001-of-00001.safetensors", f"{UP}_scale_inv"
NAN_CODES = [(torch.eye(256, 128) * x).byte().view(torch.float8_e4m3fn) for x in (127, 255)]


def with_tensors(**changes):
    def damage(directory):
        tensors = tensors_in(directory) | changes
        save_file(
            {k: x for k, x in tensors.items() if x is not None}, directory / "model.safetensors"
        )

    return damage


def with_config(**changes):
    def damage(directory):
        settings = settings_in(directory)
        settings["quantization_config"] = changes and settings["quantization_config"] | changes
        (directory / "config.json").write_text(json.dumps(settings))

    return damage


def with_weights(**changes):
    weights = {"type": "float", "num_bits": 8, "strategy": "channel"} | changes
    return with_config(quant_method="compressed-tensors", config_groups={"0": {"weights": weights}})


def with_unknown_activation(directory):
    settings = settings_in(directory) | {"hidden_act": "SILU"}
    (directory / "config.json").write_text(json.dumps(settings))


def truncated(name):
    return lambda directory: (directory / name).write_bytes((directory / name).read_bytes()[:-9])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (with_config(quant_method="awq"), "config.json describes the layout 'awq 128x128'"),
        (with_config(weight_block_size=[64, 64]), "layout 'fp8 64x64'"),
        (with_config(fmt="e5m2"), "layout 'fp8 e5m2 128x128'"),
        (with_config(quant_algo="NVFP4"), "layout 'modelopt nvfp4'"),
        (with_config(quant_method="compressed-tensors", config_groups=7), "'config_groups': 7"),
        (with_weights(type="int"), "layout 'compressed_tensors int8 channel'"),
        (with_weights(symmetric=False), "layout 'compressed_tensors float8 channel asymmetric'"),
        (with_weights(strategy="group", group_size=128), "float8 group 128'"),
        (with_config(), "is FP8, but .* has no quantization_config"),
        (with_unknown_activation, "config.json has a value .* 'SILU'"),
        (with_tensors(**{SCALE: None}), f"{SCALE} is missing"),
        (with_tensors(**{SCALE: torch.ones(1, 2)}), rf"{SCALE} is .* must hold \(2, 1\)"),
        (with_tensors(**{SCALE: torch.full((2, 1), torch.inf)}), f"{SCALE} is not finite"),
        (with_tensors(**{SCALE: torch.tensor([[1.0], [0.0]])}), f"{SCALE} is not finite and pos"),
        (with_tensors(**{SCALE: -torch.ones(2, 1)}), f"{SCALE} is not finite and positive"),
        *[(with_tensors(**{UP: codes}), f"{UP} holds NaN") for codes in NAN_CODES],
        (with_tensors(**{UP: torch.ones(256, 128)}), f"{UP} is torch.float32"),
        (with_tensors(**{UP: None}), f"no weights for {UP}"),
        (truncated(SHARD), f"{SHARD} is truncated"),
        (truncated(_files.INDEX), "index.json is not valid JSON"),
        (truncated("config.json"), "config.json is not valid JSON"),
        (lambda directory: (directory / SHARD).unlink(), f"{SHARD} is missing"),
    ],
)
def test_load_names_what_is_wrong(exported, tmp_path, damage, message):
    damage(directory := shutil.copytree(exported, tmp_path / "copy"))
    with pytest.raises((ValueError, FileNotFoundError), match=message) as error:
        load(directory)
    assert "from_pretrained" not in str(error.value)


def test_a_scale_of_one_for_zeros_does_not_cost_their_neighbours_precision(tmp_path):
    model = tiny(dtype=torch.float32)
    model.get_parameter(UP).data[::2] = 0
    export(model, tmp_path, scheme="mx")
    x = torch.randn(4, 128, requires_grad=True)

    def gradient():
        return torch.autograd.grad(load(tmp_path).model.layers[0].mlp.up_proj(x).sum(), x)

    expected, scales = gradient(), tensors_in(tmp_path)[SCALE].clone()
    scales[::2] = 127
    (shard,) = (x for x in tmp_path.glob("*.safetensors") if SCALE in load_file(x))
    save_file({k: x.clone() for k, x in load_file(shard).items()} | {SCALE: scales}, shard)
    assert_identical(gradient(), expected)
