"""What `test_distributed.py` launches: several commands in turn, since starting processes takes most of the time.

Its argument is a JSON file of the commands. After each, every process writes its exit code, its count of
collectives at each step, and whether the models that it scored were sharded.
In a run named "fails", the last process fails midway. In one named "rides", every replayed row has to ride.
"""

import gc
import json
import os
import sys
from pathlib import Path

import datasets
import torch
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor
from transformers import training_args

from retention_trainer import RetentionTrainer, config
from retention_trainer.cli import main
from retention_trainer.objectives.generative import head
from retention_trainer.reference.scorer import Scorer

from .. import tiny


def allow_sharding_on_cpu():
    """Both engines run on a CPU, but Accelerate starts them only on GPUs."""
    config._has_accelerator = training_args.is_torch_bf16_gpu_available = lambda: True
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)
    if os.environ.get("ACCELERATE_USE_DEEPSPEED"):
        os.environ["DS_ACCELERATOR"] = "cpu"
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled, for minutes.
        return
    initialise = AcceleratorState.__init__

    def start_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        initialise(self, *args, **kwargs)
        if fsdp_plugin is not None:
            PartialState().distributed_type = self.distributed_type = DistributedType.FSDP
            if self.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self.mixed_precision)
            self.fsdp_plugin = fsdp_plugin

    AcceleratorState.__init__ = start_fsdp


def train_host(name, model, folder):
    """Train one of TRL's trainers under the mixin, and save what this process has."""
    from ..hosts import small_run

    (trainer := small_run(name, model, Path(folder) / os.environ["RANK"], rows_a_device=8)).train()
    trainer.check()
    save_file({"weights": tiny.weights(trainer.model)}, Path(folder) / f"{os.environ['RANK']}.safetensors")
    return 0


def run(path):
    rank, collectives, most_logits = os.environ["RANK"], {}, head.MOST_LOGITS
    initialise, training_step = RetentionTrainer.__init__, RetentionTrainer.training_step

    def counted_step(self, *args, **kwargs):
        collectives.setdefault(self.state.global_step, torch.distributed.group.WORLD._get_sequence_number_for_group())
        if self.args.run_name == "fails" and self.state.global_step == 1 and rank == "1":
            raise RuntimeError("one process failed")
        if self.args.run_name == "rides":
            self._protection.step._replay = None  # A separate pass fails.
        return training_step(self, *args, **kwargs)

    def streaming(self, *, train_dataset, args, **others):
        head.MOST_LOGITS = 3 * 400 if args.run_name == "released" else most_logits  # The one process reads them whole.
        if args.run_name == "released" and args.deepspeed_plugin:  # ZeRO-3 would keep such small weights whole.
            thresholds = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
            args.deepspeed_plugin.deepspeed_config["zero_optimization"] |= thresholds
        if args.run_name == "streamed":
            rows = map(json.loads, Path(train_dataset.rows).read_text().splitlines())
            train_dataset = datasets.Dataset.from_list(list(rows)).to_iterable_dataset()
        initialise(self, train_dataset=train_dataset, args=args, **others)

    def noting_shards(self, model, *others):
        sharded.add(any(isinstance(weight, DTensor) for weight in model.parameters()))
        make_scorer(self, model, *others)

    sharded, make_scorer, Scorer.__init__ = set(), Scorer.__init__, noting_shards
    RetentionTrainer.__init__, RetentionTrainer.training_step = streaming, counted_step
    PartialState.destroy_process_group = lambda *_: None
    for name, command in json.loads(path.read_text()).items():
        collectives.clear()
        sharded.clear()
        gc.freeze()  # As in `conftest.py`.
        if command[0] == "mixin":
            code = train_host(*command[1:])
        else:
            code = main([argument.replace("{node}", os.environ["GROUP_RANK"]) for argument in command])
        ended = {"code": code, "collectives": collectives, "sharded": list(sharded)}
        path.with_name(f"{name}-{rank}.json").write_text(json.dumps(ended))
        torch.distributed.barrier()


def start(commands):
    if torch.accelerator.is_available():
        pass
    elif {"ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED"} & set(os.environ):
        allow_sharding_on_cpu()
    else:  # Each process is a node of its own, with its own cache.
        os.environ.update(GROUP_RANK=os.environ["RANK"], LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    run(commands)


if __name__ == "__main__":
    start(Path(sys.argv[1]))
