import importlib
import re
from pathlib import Path

import pytest

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
pytest.importorskip("peft")

WORDS = [f"w{index}" for index in range(32)]
# transformers dequantizes of its own accord only where it sees no FP8 GPU.
SEES_AN_H100 = """
from unittest import mock
from transformers.quantizers import quantizer_finegrained_fp8 as quantizer
quantizer.torch = mock.Mock(wraps=quantizer.torch, **{
    "cuda.is_available.return_value": True, "cuda.get_device_capability.return_value": (9, 0)
})
"""


@pytest.mark.filterwarnings("ignore:torchfp8")
def test_what_lora_learned_on_stored_weights_reaches_plain_transformers(
    tmp_path, monkeypatch, device, capfd
):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example = importlib.import_module("lora_fp8")
    monkeypatch.setattr(example, "RELOAD", SEES_AN_H100 + example.RELOAD)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "in")
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        eos_token_id=0,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "in")
    (tmp_path / "text").write_text(" ".join(WORDS * 20))
    paths = [tmp_path / "in", "--text", tmp_path / "text", "--output", tmp_path / "out"]
    arguments = [*map(str, paths), "--length", "17", "--prompt", "w3 w4", "--device", device]

    example.main([*arguments, "--scheme", "mx", "--steps", "40", "--learning-rate", "1e-2"])
    output = capfd.readouterr().out
    rows = re.findall(r"([\d.]+) MB .* ([\d.]+) before, ([\d.]+) trained, ([\d.]+) merged", output)
    (bf16_size, *_, bf16_merged), (size, before, _, merged) = (map(float, row) for row in rows)
    assert size < 0.6 * bf16_size
    assert merged < 0.7 * before
    assert merged == pytest.approx(bf16_merged, rel=0.05)
    assert "Reloaded without torchfp8: 'w3 w4 w5 w6 w7" in output

    with pytest.raises(SystemExit):
        example.main(arguments)
    assert "--overwrite" in capfd.readouterr().err
