"""Layers of every kind, from configs and from GGUF files."""

import json
from dataclasses import replace

import gguf as writer
import numpy as np
import pytest
from click.testing import CliRunner

from tuner.cli.plan import command
from tuner.core.errors import BadInput
from tuner.core.sizing import GIB, MIB
from tuner.estimate import cards, configs, shapes, weights
from tuner.estimate.memory import Settings, cache_by_layer
from tuner.estimate.models import MODELS
from tuner.estimate.placement import place
from tuner.ollama import gguf
from tuner.servers.read_back_gpus import sized

QWEN35_27B = {
    "model_type": "qwen3_5_text", "num_hidden_layers": 64, "hidden_size": 5120, "head_dim": 256,
    "num_attention_heads": 24, "num_key_value_heads": 4, "intermediate_size": 17408,
    "vocab_size": 248320, "max_position_embeddings": 262144, "full_attention_interval": 4,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
    "linear_num_value_heads": 48, "mtp_num_hidden_layers": 1,
}  # fmt: skip
NEMOTRON_30B = {
    "model_type": "nemotron_h", "num_hidden_layers": 52, "hidden_size": 2688, "head_dim": 128,
    "num_attention_heads": 32, "num_key_value_heads": 2, "intermediate_size": 1856,
    "hybrid_override_pattern": "MEMEM*" + "EMEMEM*" * 4 + "EMEMEMEM*EMEMEMEME", "n_groups": 8,
    "mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "vocab_size": 131072,
    "n_routed_experts": 128, "num_experts_per_tok": 6, "moe_shared_expert_intermediate_size": 3712,
}  # fmt: skip
MAMBA = {
    "model_type": "mamba",
    "n_layer": 24,
    "d_model": 768,
    "state_size": 16,
    "vocab_size": 50280,
}
GPT2 = {"model_type": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12, "vocab_size": 50257}


def cache_mib(shape, *settings, **more):
    return sum(cache_by_layer(shape, Settings(*settings, **more))) / MIB


def metadata(architecture, **keys):
    named = {f"{architecture}.{name.replace('__', '.')}": value for name, value in keys.items()}
    return {"general.architecture": architecture, **named}


@pytest.mark.parametrize(
    ("config", "billions"),
    [(QWEN35_27B, 26.9), (NEMOTRON_30B, 31.6), (MAMBA, 0.129), (GPT2, 0.124)],
)
def test_parameters_from_a_config(config, billions):
    shape = configs.from_config(config)
    assert weights.parameters(shape) / 1e9 == pytest.approx(billions, rel=0.01)


def test_a_hybrid_models_cache_and_state_are_as_in_posted_logs():
    shape = configs.from_config({"model_type": "qwen3_5", "text_config": QWEN35_27B})
    assert shape == MODELS["qwen3.6:27b"]
    assert cache_mib(shape, 262144, cache_type="q8_0") == pytest.approx(8704 + 149.62, abs=0.01)
    drafting = cache_mib(shape, 32768, cache_type="q4_0", draft_tokens=3)
    assert drafting == pytest.approx(576 + 598.5 + 128, abs=0.01)  # the last for its draft layer
    assert cache_mib(MODELS["qwen3.5:35b"], 256, slots=4) == pytest.approx(20 + 251.25, abs=0.01)


def test_a_recurrent_model_needs_no_more_for_a_longer_context():
    shape = configs.from_config(MAMBA)
    assert cache_mib(shape, 256) == cache_mib(shape, 2**20) == 24 * 4 * 19 * 1536 / MIB


def test_latent_attention_and_windows_from_a_config():
    deepseek = {
        "model_type": "deepseek_v3", "num_hidden_layers": 61, "hidden_size": 7168,
        "num_attention_heads": 128, "intermediate_size": 18432, "vocab_size": 129280,
        "max_position_embeddings": 163840, "n_routed_experts": 256, "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048, "n_shared_experts": 1, "first_k_dense_replace": 3,
        "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128, "v_head_dim": 128,
    }  # fmt: skip
    shape = configs.from_config(deepseek)
    assert shape == MODELS["deepseek-r1:671b"]
    assert sum(cache_by_layer(shape, Settings(1024))) == 61 * 1024 * 576 * 2
    text = {"model_type": "gemma3_text", "num_hidden_layers": 34, "hidden_size": 2560}
    text |= {"intermediate_size": 10240, "sliding_window": 1024}
    gemma = configs.from_config({"model_type": "gemma3", "text_config": text})
    long = Settings(32768)
    assert cache_by_layer(gemma, long) == cache_by_layer(MODELS["gemma3:4b"], long)


def test_heads_and_windows_that_differ_by_layer_in_a_gguf():
    shape = shapes.from_gguf(
        metadata(
            "gemma4",
            block_count=60,
            embedding_length=5376,
            attention__head_count=32,
            attention__head_count_kv=([16] * 5 + [4]) * 10,
            attention__key_length=512,
            attention__value_length=512,
            attention__key_length_swa=256,
            attention__sliding_window=1024,
            attention__sliding_window_pattern=([True] * 5 + [False]) * 10,
        )
    )
    assert cache_mib(shape, 32768) == cache_mib(MODELS["gemma4:31b"], 32768) == 2560 + 1200


def test_layers_that_have_one_job_each_in_a_gguf():
    sizes = {"ssm__conv_kernel": 4, "ssm__inner_size": 64, "ssm__state_size": 8}
    by_layer = {"attention__head_count_kv": [0, 0, 2], "feed_forward_length": [0, 64, 0]}
    keys = {"block_count": 3, "embedding_length": 32, "attention__head_count": 4}
    assert shapes.from_gguf(metadata("nemotron_h", **keys, **sizes, **by_layer)).mixers == "R-A"


def test_what_lacks_figures_or_writes_no_answers_has_no_shape():
    assert shapes.from_gguf({"general.architecture": "llama"}) is None
    assert shapes.from_gguf(metadata("nomic-bert", block_count=2, embedding_length=8)) is None
    with pytest.raises(ValueError, match="state_size"):
        configs.from_config(GPT2 | {"layer_types": ["linear_attention"]})


def write_hybrid(path, **splitting):
    """As Ollama's library keeps Qwen 3.5: with its draft head and its projector in the file."""
    file = writer.GGUFWriter(path, "qwen35", **splitting)
    numbers = {"block_count": 4, "embedding_length": 64, "attention.head_count": 2}
    numbers |= {"ssm.conv_kernel": 4, "ssm.inner_size": 64, "ssm.state_size": 8}
    for name, value in numbers.items():
        file.add_uint32(f"qwen35.{name}", value)
    file.add_file_type(1)
    names = ["token_embd", *(f"blk.{n}.ffn_up" for n in range(4)), "mtp.fc", "v.blk.0.ffn_up"]
    for name in names:
        file.add_tensor(f"{name}.weight", np.zeros((128, 64), np.float16))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def test_a_files_draft_head_and_projector(tmp_path):
    write_hybrid(tmp_path / "hybrid.gguf")
    shape, sizes = sized(gguf.read_header(tmp_path / "hybrid.gguf"))
    assert ([shape.mixer(n) for n in range(shape.layers)], shape.vocabulary) == ([*"RRRA-"], 128)
    assert (sizes.layers, sizes.draft, sizes.projector) == ((16384,) * 4 + (0,), 16384, 16384)
    on = cards.described("RTX 3060")
    plain, drafting = (place(shape, sizes, Settings(256, draft_tokens=n), on) for n in (0, 2))
    assert (plain.shares[0].attached, drafting.shares[0].attached) == (16384, 2 * 16384)


def test_a_split_file_is_read_whole(tmp_path):
    write_hybrid(tmp_path / "whole.gguf")
    write_hybrid(tmp_path / "split.gguf", split_max_tensors=4)
    first, second = sorted(tmp_path.glob("split-*"))
    assert gguf.read_parts(second).sizes == gguf.read_header(tmp_path / "whole.gguf").sizes
    ended = CliRunner().invoke(command, ["--model", str(first), "--gpus", "M1", "--json"])
    assert json.loads(ended.stdout)["layers_on_gpu"] == 6
    second.unlink()
    with pytest.raises(BadInput, match=f"Put {second.name} beside it"):
        gguf.read_parts(first)


def test_a_projector_pushes_layers_off_the_gpu():
    shape, on = MODELS["gemma3:12b"], cards.described("9GB 300GB/s 50TFLOPS")
    blind = replace(shape, projector=0)
    seeing, plain = (
        place(s, weights.from_shape(s, "q4_K_M"), Settings(4096), on) for s in (shape, blind)
    )
    assert (seeing.whole, plain.whole) == (False, True)
    assert seeing.shares[0].attached / GIB == pytest.approx(0.78, abs=0.02)
