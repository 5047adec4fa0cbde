import importlib
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning_models import batches, loss_of, make_trainer, module_class, network

import torchfp8

lightning = pytest.importorskip("lightning")
from torchfp8.lightning import FabricFloat8Precision, Float8Precision  # noqa: E402

TRAINERS = ["lightning.pytorch", "pytorch_lightning"]
FABRICS = ["lightning.fabric", "lightning_fabric"]
# Delayed scaling is the recipe that has state to save.
BF16 = {"weights_dtype": torch.bfloat16, "recipe": "delayed"}
FP16 = BF16 | {"weights_dtype": torch.float16}
MIXED_FP16 = BF16 | {"weights_dtype": torch.float32, "fallback_compute_dtype": torch.float16}

# Lightning's advice about data loader workers and the like.
pytestmark = pytest.mark.filterwarnings("ignore:::.*lightning.*")


def fit(package, device, options, epochs, checkpoint=None):
    model = module_class(package)()
    trainer = make_trainer(package, Float8Precision(**options), device, max_epochs=epochs)
    trainer.fit(model, batches(), batches(), ckpt_path=checkpoint)
    return trainer, model


@pytest.mark.parametrize("package", TRAINERS)
@pytest.mark.parametrize("options", [BF16, FP16, MIXED_FP16], ids=["bf16", "fp16", "mixed"])
def test_trainer_fits_validates_predicts_and_resumes(package, options, device, tmp_path):
    trainer, whole = fit(package, device, options, epochs=6)
    assert isinstance(whole.network[0], torchfp8.Float8Linear)
    assert trainer.validate(whole, batches(), verbose=False)[0]["loss"] < whole.losses[0] / 4
    assert torch.cat(trainer.predict(whole, batches())).shape == (32, 3)

    fit(package, device, options, epochs=3)[0].save_checkpoint(tmp_path / "half.ckpt")
    resumed = fit(package, device, options, 6, tmp_path / "half.ckpt")[1]
    assert resumed.losses == whole.losses[12:]
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)

    checkpoint = torch.load(tmp_path / "half.ckpt", weights_only=True)
    del checkpoint["Float8Precision"]["scaling"]
    torch.save(checkpoint, tmp_path / "forgetful.ckpt")
    assert fit(package, device, options, 6, tmp_path / "forgetful.ckpt")[1].losses != resumed.losses


def test_a_run_resumes_under_a_recipe_without_histories(device, tmp_path):
    fit(TRAINERS[0], device, BF16, epochs=1)[0].save_checkpoint(tmp_path / "delayed.ckpt")
    _, model = fit(TRAINERS[0], device, {**BF16, "recipe": "rowwise"}, 2, tmp_path / "delayed.ckpt")
    assert (len(model.losses), model.network[0].recipe.name) == (4, "rowwise")
    with pytest.warns(UserWarning, match="pass the plugin its recipe"):
        _, model = fit(TRAINERS[0], device, {**BF16, "recipe": None}, 2, tmp_path / "delayed.ckpt")
    assert (len(model.losses), model.network[0].recipe.name) == (4, "tensorwise")


@pytest.mark.parametrize("package", TRAINERS)
@pytest.mark.parametrize("fallback", [None, torch.float16])
def test_trainer_clips_true_gradients(package, fallback, device):
    plugin = Float8Precision(weights_dtype=torch.float32, fallback_compute_dtype=fallback)
    if fallback:
        plugin.scaler.load_state_dict({**plugin.scaler.state_dict(), "scale": 256.0})
    model = module_class(package)(fused=not fallback)
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    make_trainer(package, plugin, device, max_steps=1, gradient_clip_val=0.01).fit(model, batches())
    step = torch.nn.utils.parameters_to_vector(model.parameters()) - before
    assert step.norm().item() == pytest.approx(0.1 * 0.01, rel=0.01)


def set_up(package, device, options):
    plugin = FabricFloat8Precision(**options)
    fabric = importlib.import_module(package).Fabric(accelerator=device, devices=1, plugins=plugin)
    model = network()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
    return fabric, {"model": model, "optimizer": optimizer, "precision": plugin}


def run_epochs(fabric, state, epochs, loss_weight=1.0):
    losses = []
    for batch in list(batches()) * epochs:
        state["optimizer"].zero_grad()
        loss = loss_of(state["model"], fabric.to_device(batch))
        fabric.backward(loss * loss_weight)
        state["optimizer"].step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("package", FABRICS)
@pytest.mark.parametrize("options", [BF16, FP16], ids=["bf16", "fp16"])
def test_fabric_trains_and_resumes(package, options, device, tmp_path):
    fabric, state = set_up(package, device, options)
    first = run_epochs(fabric, state, 3)
    fabric.save(tmp_path / "half.ckpt", state)
    second = run_epochs(fabric, state, 3)
    assert isinstance(state["model"].module[0], torchfp8.Float8Linear)
    assert second[-4] < first[0] / 3

    fabric, state = set_up(package, device, options)
    fabric.load(tmp_path / "half.ckpt", state)
    assert run_epochs(fabric, state, 3) == second


def test_a_model_that_is_already_compiled_runs_in_fp8(device):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    model = module_class(TRAINERS[0])()
    model.network = torch.compile(model.network, backend=backend, fullgraph=True)
    make_trainer(TRAINERS[0], Float8Precision(**BF16), device, max_epochs=1).fit(model, batches())
    fabric = lightning.Fabric(accelerator=device, devices=1, plugins=FabricFloat8Precision(**BF16))
    torch.compiler.reset()
    compiled = fabric.setup(torch.compile(network(), backend=backend, fullgraph=True))
    fabric.backward(compiled(torch.ones(8, 32, device=device)).sum())
    assert [code.count("torch.ops.torchfp8._linear") for code in graphs] == [2, 2]


def test_loss_scaling_saves_gradients_that_fp16_would_flush(device):
    fabric, state = set_up(FABRICS[0], device, MIXED_FP16)
    run_epochs(fabric, state, 1, loss_weight=1e-8)
    assert 0 < state["model"].module[0].weight.grad.abs().max() < 1e-6


def test_an_overflow_skips_the_step_and_lowers_the_loss_scale(device):
    fabric, state = set_up(FABRICS[0], device, FP16)
    before = [p.clone() for p in state["model"].parameters()]
    run_epochs(fabric, state, 1, loss_weight=1e6)
    assert all(map(torch.equal, before, state["model"].parameters()))
    assert state["precision"].scaler.get_scale() == 2**16 / 2**4


def test_fsdp1_is_refused_with_the_strategy_to_use():
    with pytest.raises(TypeError, match="ModelParallelStrategy"):
        lightning.pytorch.strategies.FSDPStrategy(precision_plugin=Float8Precision(**BF16))
    with pytest.raises(TypeError, match="ModelParallelStrategy"):
        lightning.fabric.strategies.FSDPStrategy(precision=FabricFloat8Precision(**BF16))


def test_deepspeed_is_refused_with_the_strategy_to_use():
    # Stand-ins: the real classes cannot be made without DeepSpeed and a GPU.
    class DeepSpeedStrategy(lightning.pytorch.strategies.SingleDeviceStrategy):
        pass

    engine = type("DeepSpeedEngine", (), {"__module__": "deepspeed.runtime.engine"})()
    trainer = make_trainer(
        TRAINERS[0], Float8Precision(**BF16), "cpu", strategy=DeepSpeedStrategy(), max_steps=1
    )
    with pytest.raises(TypeError, match=r"DeepSpeed.*ModelParallelStrategy"):
        trainer.fit(module_class(TRAINERS[0])(), batches())
    with pytest.raises(TypeError, match=r"DeepSpeed.*ModelParallelStrategy"):
        FabricFloat8Precision(**BF16).backward(torch.ones(()), engine)


def test_the_other_plugin_is_named_when_they_are_mixed_up():
    with pytest.raises(Exception, match="give Float8Precision to a Trainer"):
        make_trainer(TRAINERS[0], FabricFloat8Precision(**BF16), "cpu")
    fabric = lightning.Fabric(accelerator="cpu", plugins=Float8Precision(**BF16))
    with pytest.raises(TypeError, match="FabricFloat8Precision"):
        fabric.backward(fabric.setup(network())(torch.ones(1, 32)).sum())


def test_two_ranks_under_ddp_and_fsdp2(device, tmp_path):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    script = Path(__file__).with_name("lightning_ranks.py")
    command = [sys.executable, *launch, script, device, tmp_path]
    subprocess.run(command, check=True, timeout=280, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})


def test_the_example_trains(device, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/lightning_trainer.py"))
    before, after = example["main"](["--accelerator", device, "--steps", "40"])
    assert after < before / 2
    assert "tensorwise" in capsys.readouterr().out
