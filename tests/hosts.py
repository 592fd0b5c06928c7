"""TRL's trainers on the toy skills, with the mixin and without."""

import trl
from datasets import Dataset
from transformers import set_seed

from retention_trainer import RetentionMixin

from . import tiny, tiny_kinds

PROTECTED = {skill: tiny.unseen_rows(skill, 160) for skill in tiny.OLD_SKILLS}
ROWS = tiny.skill_rows("new")[:256]


def preference(row):
    a = row["prompt"].split()[1]
    return {"prompt": row["prompt"], "chosen": row["completion"], "rejected": f"{a} comes first"}


def says_rain(completions, **_):
    return [float("rain" in completion) for completion in completions]


def make_host(name, model, folder, method, seed=42, retention=None, target=ROWS[:64], **settings):
    """Return one of TRL's trainers, under the mixin unless `method` is `None`."""
    host, parts = getattr(trl, f"{name}Trainer"), {"processing_class": tiny.make_tokenizer(pad_token="<|end|>")}
    shared = {"max_steps": 2, "learning_rate": 3e-3, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    shared |= {"bf16": False, "gradient_checkpointing": False, "report_to": "none", "seed": seed}
    rows, protected = list(map(preference, ROWS[:64])), PROTECTED
    if name in ("GRPO", "RLOO"):
        rows, parts["reward_funcs"] = [{"prompt": row["prompt"]} for row in rows], says_rain
        shared |= {"num_generations": 8, "max_completion_length": 4, "temperature": 2.0, "beta": 0.0}
    elif name == "SFT":
        rows = target
    elif name == "Reward":
        rows, protected = tiny_kinds.preferred("new", 0, 64), {"old": tiny_kinds.preferred("old", 1000, 40)}
    if method is not None:
        host = type(f"Retention{host.__name__}", (RetentionMixin, host), {})
        own = {"reference_cache_dir": str(folder / "cache"), "max_new_tokens": 8, "compared_answers": 0}
        parts |= {"protected_datasets": protected, "retention_kwargs": own | {"method": method} | (retention or {})}
    set_seed(0)
    args = getattr(trl, f"{name}Config")(str(folder / str(method)), **shared | settings)
    return host(model, args=args, train_dataset=Dataset.from_list(rows), **parts)


def small_run(name, model, folder, rows_a_device):
    """SGD, because Adam would hide a gradient of the wrong size."""
    settings = {"optim": "sgd", "learning_rate": 0.1, "max_steps": 3, "per_device_train_batch_size": rows_a_device}
    return make_host(name, model, folder, "auto", **settings)
