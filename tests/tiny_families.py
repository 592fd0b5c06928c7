"""Tiny real models of the main families, with random weights."""

import transformers as hf

from retention_trainer import ProtectedTask

from . import tiny

ROWS = tiny.unseen_rows("last", 7)
HELD_OUT = ROWS[4:]
TEXT = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT |= {"num_key_value_heads": 1, "head_dim": 8, "vocab_size": 400, "initializer_range": 0.2}
TEXT |= {"bos_token_id": 2, "eos_token_id": 0, "pad_token_id": None}
VISION = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4}


def qwen3_5():
    text = TEXT | {"layer_types": ["linear_attention", "full_attention"]}
    text |= {"linear_key_head_dim": 4, "linear_value_head_dim": 4}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    text |= {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    return hf.Qwen3_5Config(text_config=text, vision_config=vision | {"patch_size": 4, "num_position_embeddings": 4})


def gemma3(**settings):
    return hf.Gemma3Config(text_config=TEXT, vision_config=VISION, mm_tokens_per_image=4, **settings)


#: Each family's class, and a function that makes its config.
FAMILIES = {
    "llama": ("LlamaForCausalLM", lambda: hf.LlamaConfig(**TEXT)),
    "qwen3": ("Qwen3ForCausalLM", lambda: hf.Qwen3Config(**TEXT, tie_word_embeddings=True)),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", qwen3_5),
    "gemma3": ("Gemma3ForConditionalGeneration", gemma3),
    "mistral": ("MistralForCausalLM", lambda: hf.MistralConfig(**TEXT)),
    "mistral3": (
        "Mistral3ForConditionalGeneration",
        lambda: hf.Mistral3Config(vision_config=dict(VISION), text_config=dict(TEXT), image_token_index=399),
    ),
    "gpt_oss": ("GptOssForCausalLM", lambda: hf.GptOssConfig(**TEXT, num_local_experts=2, num_experts_per_tok=2)),
    "lfm2": ("Lfm2ForCausalLM", lambda: hf.Lfm2Config(**TEXT, layer_types=["conv", "full_attention"])),
}


def save(family, folder, tokenizer):
    hf.set_seed(0)
    name, config = FAMILIES[family]
    getattr(hf, name)(config()).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def train(make_trainer, trainer, **settings):
    """Take two large steps on a few rows, and save. Return the trainer and what it says of `HELD_OUT`."""
    protected = {"t": ProtectedTask(ROWS[:4], eval=HELD_OUT)}
    data = {"train_dataset": tiny.skill_rows("new")[:8], "protected_datasets": protected}
    defaults = {"max_steps": 2, "learning_rate": 3e-2, "compared_answers": 0, "finish": False}
    trainer = make_trainer(trainer=data | trainer, **defaults | settings)
    trainer.train()
    trainer.save_model()
    return trainer, trainer.check().tasks[0]
