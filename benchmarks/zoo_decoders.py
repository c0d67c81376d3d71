"""Language models as onnxruntime-genai's model builder exports them for the CPU, with its defaults.

    python zoo_decoders.py OUT [NAME...]

The layout is that of zoo.py. The data sets are one conversation with the state fed back: a step, the prompt before it
and the step after it; then a long prompt in a batch of two, and its step. All but `chat_int4` are tiny, with seeded
weights. `chat_int4` also gets model.gguf, the same weights for llama.cpp, with no tokenizer.
"""

from __future__ import annotations

import json
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import transformers as hf
from huggingface_hub import snapshot_download
from zoo import Feeds, Model, main, session

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run_builder(source: str, path: Path, precision: str) -> None:
    import onnxruntime_genai.models as models

    sys.path.insert(0, str(models.__path__[0]))
    # The builder of 0.18 cannot read Gemma 3's rope settings as transformers 5 writes them.
    rope = patch("builders.gemma.Gemma3Model.make_rope_init", lambda _, c: setattr(c, "rope_local_base_freq", 1e4))
    with (
        tempfile.TemporaryDirectory() as scratch,
        rope,
        patch(
            "sys.argv",
            [
                "builder",
                "-i",
                source,
                "-o",
                str(path.parent),
                "-p",
                precision,
                "-e",
                "cpu",
                "-c",
                scratch,
                "--extra_options",
                "hf_token=false",
            ],
        ),
    ):
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")


def conversation(path: Path) -> list[Feeds]:
    """A windowed cache gets the window's size and both prompts fill it, so no row of it is unspecified."""
    runner, rng = session(path), np.random.default_rng(0)
    config = json.loads((path.parent / "genai_config.json").read_text())["model"]["decoder"]
    dims = {
        "past_sequence_length": 0,
        "kv_cache_dim": config["head_size"],
        "past_sliding_length": config.get("sliding_window", {}).get("window_size"),
    }
    shapes, sets = {i.name: i.shape for i in runner.get_inputs()}, []
    for batch, lengths in (1, (13, 1, 1)), (2, (30, 1)):
        state = {
            name: np.zeros([(dims | {"batch_size": batch}).get(d, d) for d in shape], np.float32)
            for name, shape in shapes.items()
            if "past" in name
        }
        for new, total in zip(lengths, np.cumsum(lengths)):
            feeds = {
                "input_ids": rng.integers(3, 500, (batch, new)),
                "attention_mask": np.ones((batch, total), np.int64),
            }
            if "position_ids" in shapes:
                feeds["position_ids"] = np.tile(np.arange(total - new, total), (*shapes["position_ids"][:-2], batch, 1))
            sets.append(feeds | state)
            presents = [name.replace("past_key_values", "present").replace("past", "present") for name in state]
            state = dict(zip(state, runner.run(presents, sets[-1])))
    return [sets[1], sets[0], *sets[2:]]


def write_gguf(source: str, path: Path) -> None:
    """Q4_0 throughout: blocks of 32, as in the ONNX file."""
    import gguf

    net = hf.AutoModelForCausalLM.from_pretrained(source).float()
    c, out, kind = net.config, gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType.Q4_0
    out.add_context_length(c.max_position_embeddings)
    out.add_embedding_length(c.hidden_size)
    out.add_block_count(c.num_hidden_layers)
    out.add_feed_forward_length(c.intermediate_size)
    out.add_head_count(c.num_attention_heads)
    out.add_head_count_kv(c.num_key_value_heads)
    out.add_layer_norm_rms_eps(c.rms_norm_eps)
    out.add_rope_freq_base(c.rope_parameters["rope_theta"])
    out.add_vocab_size(c.vocab_size)
    out.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, c.num_hidden_layers)
    for key, tensor in net.state_dict().items():
        name, w = names.get_name(key, try_suffixes=(".weight",)), tensor.numpy()
        if ".attn_q." in name or ".attn_k." in name:  # llama.cpp rotates neighbouring pairs
            w = w.reshape(-1, 2, c.head_dim // 2, w.shape[1]).swapaxes(1, 2).reshape(w.shape)
        out.add_tensor(name, *((gguf.quantize(w, kind), None, kind) if w.ndim == 2 else (w,)))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def chat_int4(path: Path) -> list[Feeds]:
    """Its MatMulNBits may round activations to 8 bits, so correct engines differ by a few per cent."""
    source = snapshot_download(CHAT, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    run_builder(source, path, "int4")
    write_gguf(source, path.with_suffix(".gguf"))
    return conversation(path)


def tiny(path: Path, kind: str, precision: str = "fp32", **options: Any) -> list[Feeds]:
    config = (
        dict(
            vocab_size=512,
            hidden_size=128,
            intermediate_size=256,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            max_position_embeddings=256,
            bos_token_id=1,
            eos_token_id=2,
            pad_token_id=0,
            initializer_range=0.1,
        )
        | options
    )
    if kind == "qwen3_5":
        vision = dict(depth=1, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=config["hidden_size"])
        net = hf.Qwen3_5ForConditionalGeneration(hf.Qwen3_5Config(text_config=config, vision_config=vision))
    else:
        net = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **config))
    with tempfile.TemporaryDirectory() as source:
        net.save_pretrained(source)
        hf.AutoTokenizer.from_pretrained(CHAT).save_pretrained(source)
        run_builder(source, path, precision)
    return conversation(path)


def gemma3(path: Path) -> list[Feeds]:
    return tiny(path, "gemma3_text", head_dim=32, sliding_window=8, num_hidden_layers=6)


def gpt_oss(path: Path) -> list[Feeds]:
    return tiny(
        path,
        "gpt_oss",
        head_dim=32,
        num_local_experts=4,
        num_experts_per_tok=2,
        sliding_window=8,
        intermediate_size=128,
    )


def lfm2_moe_int4(path: Path) -> list[Feeds]:
    return tiny(
        path,
        "lfm2_moe",
        "int4",
        layer_types=["conv", "full_attention"],
        num_dense_layers=1,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
    )


def qwen35(path: Path) -> list[Feeds]:
    rope = dict(
        rope_type="default", rope_theta=1e4, partial_rotary_factor=0.25, mrope_section=[3, 3, 2], mrope_interleaved=True
    )
    return tiny(
        path,
        "qwen3_5",
        head_dim=64,
        layer_types=["linear_attention", "full_attention"],
        rope_parameters=rope,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
    )


MODELS = {
    m.build.__name__: m
    for m in [
        Model(chat_int4, 0, 5.0, l2=0.1),
        Model(gemma3, 1e-4, 2e-4),
        Model(gpt_oss, 1e-4, 2e-4),
        Model(lfm2_moe_int4, 0, 0.5, l2=0.06),
        Model(qwen35, 1e-4, 2e-4),
    ]
}

if __name__ == "__main__":
    main(MODELS)
